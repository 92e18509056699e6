"""Finds and reads the files that node.include names."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.text import natural, printable
from trtllmd.common.units import format_size
from trtllmd.config.document import Document, read_document
from trtllmd.config.limits import MAX_BYTES, MAX_FILES

_KEY = ("node", "include")


@dataclass
class Gaps:
    """Where `node.include` found nothing, as it would after a mishap."""

    paths: list[str] = field(default_factory=list)  # These files are empty, or folders not there.
    patterns: list[str] = field(default_factory=list)  # These match no file.


def included(
    main: Document, patterns: Sequence[str], problems: list[Problem], gaps: Gaps
) -> Iterator[Document]:
    """Yields each included file once, in the order of the patterns and then of the names."""
    seen = {os.path.realpath(main.path)}
    size = main.size
    for pattern in patterns:
        if not (paths := _matches(pattern, main, problems, gaps.paths)):
            gaps.patterns.append(pattern)
        for path in paths:
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            if len(seen) > MAX_FILES + 1:
                problems.append(
                    main.problem(_KEY, f"names more than {MAX_FILES} files, the limit.")
                )
                return
            try:
                document = read_document(path)
            except ConfigError as error:
                problems += [p if p.line else main.problem(_KEY, str(p)) for p in error.problems]
                size += min(os.path.getsize(path), MAX_BYTES // 4) if os.path.isfile(path) else 0
            else:
                size += document.size
                if not document.size:
                    gaps.paths.append(document.path)
                if size <= MAX_BYTES:
                    yield document
            if size > MAX_BYTES:
                message = f"makes the config larger than {format_size(MAX_BYTES)}, the limit."
                problems.append(main.problem(_KEY, message))
                return


def _matches(pattern: str, main: Document, problems: list[Problem], gaps: list[str]) -> list[str]:
    # Brackets in the name of the config's own folder are not part of the user's pattern.
    base = os.path.join(main.folder, "") if pattern.startswith(main.folder + "/") else ""
    written = pattern.removeprefix(base)
    if glob.escape(written) == written:
        return [pattern]
    # glob takes a folder that it can't list for an empty one, and a reload would then stop slots.
    steps = takewhile(lambda step: glob.escape(step) == step, written.split("/"))
    folder = os.path.normpath(base + "/".join(steps) + "/")
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        gaps.append(folder)
    except OSError as error:
        message = f"can't list {printable(folder)}: {error.strerror}. Let this user read it."
        problems.append(main.problem(_KEY, message))
    found = islice(glob.iglob(glob.escape(base) + written), MAX_FILES + 2)
    return sorted((path for path in found if not os.path.isdir(path)), key=natural)
