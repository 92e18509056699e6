"""Text from servers and users, made fit to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes newlines, and whatever could move a terminal's cursor or reorder its text."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def natural(name: str) -> list[int | str]:
    """Returns a sort key that puts slot-2 before slot-10."""
    parts = re.split(r"([0-9]+)", name)
    return [*(int(part) if at % 2 else part for at, part in enumerate(parts)), -1, name]


def suggest(word: str, choices: list[str]) -> str:
    """Returns ' Did you mean X?' for the closest choice, or '' if none is close."""
    import difflib  # Imported here, so that only errors pay for it.

    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower()[:100], lowered)
    # To difflib, two swapped letters are further off than a lost one.
    close.sort(key=lambda choice: sorted(choice) != sorted(word.lower()))
    return f" Did you mean {lowered[close[0]]}?" if close else ""
