"""Walks things that lead to one another."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(start: T, neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """Returns `start` and all that it leads to, each once, and the nearest first."""
    found = [start]
    for one in found:  # The list grows as it is walked.
        found += [other for other in dict.fromkeys(neighbours(one)) if other not in found]
    return found
