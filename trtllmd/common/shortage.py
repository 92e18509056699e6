"""The errors that mean this process is short of descriptors or memory, whatever it asked for."""

import errno
import os

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
WHILE_SHORT = 0.2  # These seconds pass between two tries.


def is_short() -> bool:
    """Says whether this process could not open a file now."""
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError as error:
        return error.errno in SHORTAGES
    return False
