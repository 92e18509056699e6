"""Python environments that Triton unpacks into /tmp, and that stay there if it is killed.

It does so for a model whose EXECUTION_ENV_PATH is a tarball, whatever TMPDIR says. The folder's
name shows no slot, but the model's stub has it in LD_LIBRARY_PATH. A note in the launch's tmp_dir
then keeps the name for any later daemon. A Triton that unpacks nothing leaves an empty folder,
which stays, as nothing shows whose it is.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from trtllmd.common.files import is_our_folder, remove_tree
from trtllmd.host import procfs

_LIBRARIES = re.compile(r"/tmp/(python_env_\w{6})/\d+/lib(:|$)")
_NOTE = re.compile(r"\.unpacked-(python_env_\w{6})")


def note_used(stubs: Iterable[int], tmp_dir: str, since: float) -> set[int]:
    """Notes the folders of these stubs, and returns the stubs that need no second look.

    A folder that is older than their launch is somebody else's.
    """
    done = set()
    for pid in stubs:
        with suppress(OSError):
            variables = procfs.environment(pid)
            found = _LIBRARIES.match(variables.get("LD_LIBRARY_PATH", ""))
            if found and os.lstat(f"/tmp/{found[1]}").st_mtime >= since:
                with suppress(FileExistsError):
                    os.mkdir(os.path.join(tmp_dir, f".unpacked-{found[1]}"))
            if any(variables):  # A process shows none in the middle of its exec.
                done.add(pid)
    return done


def remove_noted(tmp_dir: str, called_off: Callable[[], bool]) -> None:
    """Removes the folders that were noted for a launch that is gone."""
    for note in filter(None, map(_NOTE.fullmatch, os.listdir(tmp_dir))):
        if is_our_folder(folder := f"/tmp/{note[1]}"):
            remove_tree(folder, called_off)
