"""The mount table, which names a mount without touching it."""

import os
import re

_ESCAPE = re.compile(rb"\\([0-7]{3})")


def mount_points() -> set[str]:
    with open("/proc/self/mounts", "rb") as table:
        escaped = [row.split(b" ")[1] for row in table]
    return {os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), one)) for one in escaped}
