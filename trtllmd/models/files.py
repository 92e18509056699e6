"""Bounded reading of files that someone else wrote."""

import os
import stat

from trtllmd.common.errors import Problem, Severity
from trtllmd.common.units import format_size


class Unreadable(Exception):
    """A file or folder gave no facts. `problem` says whether that stops a launch."""

    def __init__(
        self, message: str, file: str = "", line: int = 0, severity: Severity = Severity.NOTE
    ) -> None:
        super().__init__(message)
        self.problem = Problem(message, file, line, severity=severity)


def read_text(path: str, limit: int, encoding: str = "utf-8-sig") -> str:
    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError) as error:
        raise _failed(path, error) from None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise Unreadable("not a regular file, so it was not checked.", path)
        with open(descriptor, "rb", closefd=False) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise _failed(path, error) from None
    finally:
        os.close(descriptor)
    if len(data) > limit:
        raise Unreadable(f"larger than {format_size(limit)}, so it was not checked.", path)
    return data.decode(encoding, errors="replace")


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except NotADirectoryError:
        message = f"{path} is not a folder. Correct the path."
        raise Unreadable(message, severity=Severity.ERROR) from None
    except (OSError, ValueError) as error:
        raise _failed(path, error) from None


def is_remote(path: str) -> bool:
    """Returns whether the path is a URL. Triton reads s3://, gs:// and as:// repositories."""
    return "://" in path


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, max(offset, 0)) + 1


def _failed(path: str, error: OSError | ValueError) -> Unreadable:
    if isinstance(error, PermissionError):  # `check` may run as another user than the servers
        return Unreadable(f"this user may not read {path}, so it was not checked.")
    if isinstance(error, FileNotFoundError):
        cause = "does not exist"
    else:
        cause = f"can't be read ({getattr(error, 'strerror', error)})"
    return Unreadable(f"{path} {cause}. Correct the path, or mount it.", severity=Severity.ABSENT)
