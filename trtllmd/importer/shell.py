"""Splits a shell script into simple commands, expanding the variables that it sets itself."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# Marks a part of a word that only running the script could tell. No script holds a NUL.
UNKNOWN = "\0"
ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)

_MAX_EXPANDED = 2**22  # A=$A$A doubles on every line
_GAP = re.compile(r"(?:[ \t\xa0]|\\[ \t]*\n|#.*)*")
_REDIRECT = re.compile(r"[0-9]{0,3}(<<<|<<-?|&>>?|[<>]&|>>|>\||[<>])")
_SEPARATOR = re.compile(r"&&|\|\||[;&|()\n]")
_PLAIN = re.compile(r"""[^ \t\xa0\n;&|()<>'"\\$`]+""")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_VARIABLE = re.compile(r"\$(?:(\w+|[@*#?!$-])|\{(\w+)(?:(:?[-=])([^{}`]*))?\})", re.ASCII)
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class Unclosed(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    redirected: bool
    ender: str  # the separator after it


class Lexer:
    """Lazy, so that `lookup` sees what the commands before have set."""

    def __init__(self, text: str, lookup: Callable[[str], str | None], line: int = 1) -> None:
        self._text, self._lookup, self._line = text + "\n", lookup, line
        self._at = self._counted = self._expanded = 0

    def commands(self) -> Iterator[Command]:
        """Raises Unclosed."""
        words: list[str] = []
        here_documents: list[str] = []
        redirected, line = False, self._line
        while self._take(_GAP) and self._at < len(self._text):
            line = line if words else self._line_now()
            if redirect := self._take(_REDIRECT):
                self._take(_GAP)
                target = "".join(self._word(split=False))
                here_documents += [target] if redirect[1] in ("<<", "<<-") else []
                redirected = True
            elif separator := self._take(_SEPARATOR):
                yield Command(line, words, redirected, separator[0])
                words, redirected = [], False
                while separator[0] == "\n" and here_documents:
                    self._skip_past(here_documents.pop(0))
            else:
                words += self._word(split=not re.match(r"\w+\+?=", self._peek(256)))
        yield Command(line, words, redirected, "\n")

    def _line_now(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _peek(self, count: int) -> str:
        return self._text[self._at : self._at + count]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def _skip_past(self, marker: str) -> None:
        while (end := self._text.find("\n", self._at)) >= 0:
            line, self._at = self._text[self._at : end], end + 1
            if line.strip() == marker:
                return

    def _until(self, closer: str) -> str:
        end = self._text.find(closer, self._at + 1)
        if end < 0:
            raise Unclosed(self._line_now())
        inside, self._at = self._text[self._at + 1 : end], end + 1
        return inside

    def _word(self, *, split: bool) -> list[str]:
        """One word as written, which a variable outside quotes may turn into several or none."""
        fields: list[list[str]] = [[]]
        while True:
            char = self._peek(1)
            if plain := self._take(_PLAIN):
                fields[-1].append(plain[0])
            elif char == "'":
                fields[-1].append(self._until("'"))
            elif char == '"':
                fields[-1].append(self._double_quoted())
            elif char == "\\":
                fields[-1] += self._peek(2)[1:].strip("\n")
                self._at += 2
            elif char in ("$", "`"):
                value = self._expansion()
                first, *rest = re.split(r"\s+", value) if split else [value]
                fields[-1] += [first] if first else []
                fields += [[piece] if piece else [] for piece in rest]
            else:
                return ["".join(pieces) for pieces in fields if pieces]

    def _double_quoted(self) -> str:
        line, pieces = self._line_now(), []
        self._at += 1
        while (char := self._peek(1)) != '"':
            if not char:
                raise Unclosed(line)
            if plain := self._take(_IN_QUOTES):
                pieces.append(plain[0])
            elif char == "\\":
                pair = self._peek(2)
                pieces.append(pair[1:].strip("\n") if pair[1:] in '"\\$`\n' else pair)
                self._at += 2
            else:
                pieces.append(self._expansion())
        self._at += 1
        return "".join(pieces)

    def _expansion(self) -> str:
        if found := self._take(_VARIABLE):
            value = self._value(found[1] or found[2])
            if found[3] and (value is None or (not value and found[3][0] == ":")):
                return self._fallback(found[4])
            return UNKNOWN if value is None else value
        if self._peek(1) == "`":
            inside = self._until("`")
        elif self._peek(2) in ("$(", "${"):
            inside = self._bracketed()
        else:
            self._at += 1
            return UNKNOWN if self._peek(1) == "'" else "$"  # $'...' has escapes of its own
        if inside.startswith("("):
            return self._arithmetic(inside)
        return (self._value("PWD") if inside == "pwd" else None) or UNKNOWN

    def _value(self, name: str) -> str | None:
        value = self._lookup(name)
        self._expanded += len(value or "")
        return value if self._expanded <= _MAX_EXPANDED else UNKNOWN

    def _fallback(self, text: str) -> str:
        """The word in ${NAME:-word}."""
        if re.search(r"\$\(|[\\']", text):
            return UNKNOWN
        return re.sub(r"\$(\w+)", lambda n: self._value(n[1]) or UNKNOWN, text.replace('"', ""))

    def _bracketed(self) -> str:
        opener = self._peek(2)[1]
        depth, start = 0, self._at + 2
        brackets = re.compile("[()]" if opener == "(" else "[{}]")
        for found in brackets.finditer(self._text, self._at):
            depth += 1 if found[0] == opener else -1
            if not depth:
                self._at = found.end()
                return self._text[start : found.start()]
        raise Unclosed(self._line_now())

    def _arithmetic(self, text: str) -> str:
        """Sums and products, which is how scripts derive one port from another."""
        text = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", lambda n: self._value(n[1]) or UNKNOWN, text)
        if not re.fullmatch(r"[0-9+*() -]{1,100}", text):
            return UNKNOWN
        try:
            return str(_calculate(ast.parse(text, mode="eval").body))
        except (SyntaxError, ValueError):
            return UNKNOWN


def _calculate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return int(_OPERATORS[type(node.op)](_calculate(node.left), _calculate(node.right)))
    raise ValueError(node)
