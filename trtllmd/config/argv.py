"""Command lines: a list, or a string that is split as a shell would split it."""

import re
import shlex

from trtllmd.config.kinds import SCALAR, as_list, as_path, as_text, as_word, kind, one_or_many

_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""", re.DOTALL)
# A continued line, or a no-break space from a web page, parts two words as a space does.
_QUOTED_OR_SPACE = re.compile(rf"(?P<space>\\\n|\s)|{_QUOTED.pattern}", re.DOTALL)
_NEEDS_A_SHELL = re.compile(r"[|&;<>`]+|\$(?=[({A-Za-z_])|(?<!\S)#")


def _split(text: str) -> list[str]:
    text = _QUOTED_OR_SPACE.sub(lambda found: " " if found["space"] else found[0], text)
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError(
            "has a quote that is never closed, or ends in a backslash. A list needs no quoting."
        ) from None
    unquoted = _QUOTED.sub("_", text)
    if re.search("[\u2018\u2019\u201c\u201d]", unquoted):
        raise ValueError("has curly quotes, which hold no words together. Use straight ones.")
    if found := _NEEDS_A_SHELL.search(unquoted):
        raise ValueError(
            f"{found[0][:3]} means something only to a shell, and none is used. "
            'Write ["sh", "-c", "..."] to have one, or put it in quotes to pass it on as text.'
        )
    return words


@kind(one_or_many(SCALAR))
def arguments(value: object, _: str) -> tuple[str, ...]:
    if not isinstance(value, str | list):
        raise ValueError('takes a list of words, such as ["--flag", "value"], or one string.')
    words = _split(as_text(value)) if isinstance(value, str) else value
    return tuple(as_word(word) for word in as_list(words))


@kind(one_or_many(SCALAR))
def command(value: object, folder: str) -> tuple[str, ...]:
    words: tuple[str, ...] = arguments.parse(value, folder)
    if not words:
        return ()
    first = words[0]
    if not first.strip():
        raise ValueError("starts with an empty word. The first word is the program to run.")
    if found := re.match(r"([A-Za-z_][A-Za-z0-9_]*)=", first):
        raise ValueError(f'starts by setting a variable. Write env.{found[1]} = "..." instead.')
    return (as_path(first, folder) if first.startswith(("~", "./", "../")) else first, *words[1:])
