"""A killed server's scratch files in /dev/shm are removed, though their names show no slot."""

import json
import mmap
import os
import secrets
import signal
import sys
from pathlib import Path

import pytest

from tests.support.waiting import until

SHM = Path("/dev/shm")
# It makes what vLLM's libraries do, maps the files that it is given, and writes down the former.
SERVER = """
import json, mmap, multiprocessing, os, sys, time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

given = [mmap.mmap(os.open(path, os.O_RDWR), 0) for path in sys.argv[2:]]
memory, lock = SharedMemory(create=True, size=4096), multiprocessing.get_context("spawn").Lock()
registered = f"__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
Path("/dev/shm", registered).touch()
made = [memory.name, "sem." + lock._semlock.name[1:], registered]
Path(sys.argv[1] + ".tmp").write_text(json.dumps(made))
os.rename(sys.argv[1] + ".tmp", sys.argv[1])
time.sleep(600)
"""


@pytest.fixture
def make_file():
    paths = []

    def make(prefix="psm_"):
        paths.append(SHM / f"{prefix}{secrets.token_hex(4)}")
        paths[-1].write_bytes(b"data")
        return paths[-1]

    yield make
    for path in paths:
        path.unlink(missing_ok=True)


def slot(node, name, *given):
    command = [sys.executable, "-c", SERVER, str(node.folder / f"{name}.json"), *map(str, given)]
    return {"runtime": "command", "command": command, "restart": {"policy": "never"}}


def is_noted(node, name):
    folders = (SHM / folder for folder in node.shm_files())
    return any((folder / f".uses-{name}").is_symlink() for folder in folders)


def made_by(node, name):
    """Returns a server's files, once the daemon has seen them."""
    until((listing := node.folder / f"{name}.json").exists, "the server's files")
    names = json.loads(listing.read_text())
    until(lambda: all(is_noted(node, name) for name in names), "the daemon's notes")
    return [SHM / name for name in names]


def kill(slot):
    """Python's resource tracker dies too, so that it can't tidy up."""
    os.killpg(slot["pid"], signal.SIGKILL)


def left(paths):
    return [path for path in paths if path.exists()]


def test_they_go_with_their_server_and_a_neighbours_stay(node):
    node.run({name: slot(node, name) for name in "ab"})
    files = {name: made_by(node, name) for name in "ab"}
    kill(node.slot("a"))
    node.wait_state("a", "failed")
    assert (left(files["a"]), left(files["b"])) == ([], files["b"])
    kill(node.slot("b"))
    node.wait_state("b", "failed")
    assert left(files["b"]) == []


def test_they_go_although_the_server_died_while_there_was_no_daemon(node):
    node.run({"a": slot(node, "a")})
    files, daemon, old = made_by(node, "a"), node.daemon_pid, node.slot("a")
    os.kill(daemon, signal.SIGSTOP)
    kill(old)
    os.kill(daemon, signal.SIGKILL)
    node.wait_daemon(daemon)
    node.wait_state("a", "failed")
    assert left(files) == []


def test_what_may_be_of_use_to_another_stays(node, make_file):
    weights, unrelated = make_file("gguf_"), make_file()
    node.run({"a": slot(node, "a", weights)})
    shared, replaced, own = made_by(node, "a")
    make_file("new_").rename(replaced)
    with shared.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        kill(node.slot("a"))
        node.wait_state("a", "failed")
    others = [weights, unrelated, shared, replaced]
    found = left([own, *others])
    for path in (shared, replaced):
        path.unlink(missing_ok=True)
    assert found == others
