"""Run a command as the user nobody: `python nobody.py COMMAND...`, as root.

The interpreter or the checkout may lie below a folder that only root can enter. In a private mount
namespace such a folder is covered by an empty one that holds just those trees. Nothing changes
outside, and the command keeps this pid and no privilege.
"""

import ctypes
import os
import pwd
import stat
import sys
from pathlib import Path

CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000
LIBC = ctypes.CDLL(None, use_errno=True)


def prefix():
    """What to put before a command so that it does not run as root."""
    return [sys.executable, "-I", __file__] if os.geteuid() == 0 else []


def give(folder):
    if os.geteuid() == 0:
        user = pwd.getpwnam("nobody")
        for path in (folder, *folder.rglob("*")):
            os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


def check(result, what):
    if result:
        sys.exit(f"can't {what}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind, flags, options=None):
    result = LIBC.mount(source.encode(), bytes(target), kind, ctypes.c_ulong(flags), options)
    check(result, f"mount {target}")


def closed_ancestor(tree):
    return next((p for p in reversed(tree.parents) if not p.stat().st_mode & stat.S_IXOTH), None)


def expose(trees):
    closed = {tree: ancestor for tree in trees if (ancestor := closed_ancestor(tree))}
    if not closed:
        return
    check(LIBC.unshare(CLONE_NEWNS), "make a mount namespace")
    mount("none", Path("/"), None, MS_REC | MS_PRIVATE)
    handles = {tree: os.open(tree, os.O_PATH) for tree in sorted(closed)}
    for ancestor in set(closed.values()):
        mount("tmpfs", ancestor, b"tmpfs", 0, b"mode=755")
    for tree, handle in handles.items():
        tree.mkdir(parents=True, exist_ok=True)
        mount(f"/proc/self/fd/{handle}", tree, None, MS_BIND | MS_REC)


def main():
    user = pwd.getpwnam("nobody")
    os.umask(0o022)
    checkout = Path(__file__).parents[2]
    expose({Path(tree).resolve() for tree in (sys.base_prefix, sys.prefix, checkout)})
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
