"""Kills the daemon at the Nth system call of its next launch. N is in the file $CRASH_AT."""

import os
import sys

CALLS = ("open", "os.mkdir", "os.remove", "os.rename", "subprocess.Popen")
left = None


def watch(event, args):
    global left
    if left is None and event == "os.mkdir" and str(args[0]).startswith("/dev/shm/trtllmd"):
        try:
            with open(os.environ["CRASH_AT"]) as file:
                count = int(file.read())
        except FileNotFoundError:
            return
        os.unlink(os.environ["CRASH_AT"])
        left = count
    elif left is not None and event in CALLS:
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)


if "trtllmd.cli.daemon" in " ".join(sys.orig_argv):
    sys.addaudithook(watch)
