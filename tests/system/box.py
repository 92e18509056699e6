"""A booted Debian container, with the checkout at /src, real Triton and real Ansible."""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import tomli

from tests.support.waiting import until
from trtllmd.demo.triton import INFER_PATH, inference_probe

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CONFIG = "/etc/trtllmd/trtllmd.toml"

_TRITON_SLOT = """
import json, pathlib
from trtllmd.demo.triton import find_mpi, slot_settings
mpi = find_mpi()
print(json.dumps([str(mpi.mpirun), slot_settings(pathlib.Path("/srv/demo"), mpi)]))
"""
_POST = """
import sys, urllib.request
print(urllib.request.urlopen(sys.argv[1], sys.argv[2].encode(), 60).read().decode())
"""


def base_tree():
    """Built once for each recipe, and kept in the user's cache."""
    project = tomli.loads((ROOT / "pyproject.toml").read_text())
    requirements = [
        " ".join(project["project"]["optional-dependencies"]["demo"]),
        *project["build-system"]["requires"],
        *project["project"]["dependencies"],
    ]
    recipe = hashlib.sha256((HERE / "tree.sh").read_bytes() + repr(requirements).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trtllmd-tests")
    cache.mkdir(parents=True, exist_ok=True)
    tree, draft = cache / f"tree-{recipe.hexdigest()[:12]}", cache / "draft"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not tree.exists():
            subprocess.run([HERE / "tree.sh", draft, sys.executable, *requirements], check=True)
            draft.rename(tree)
    return tree


def copy_source(folder):
    folder.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in ("trtllmd", "systemd", "ansible"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)


class Box:
    def __init__(self, folder):
        self._script = [HERE / "box.sh", f"trtllmd-box-{secrets.token_hex(4)}"]
        self._folder = folder

    def up(self, *options):
        """`options` go to systemd-nspawn."""
        source, console = self._folder / "src", self._folder / "console.log"
        copy_source(source)
        with console.open("w") as log:
            argv = [*self._script, "up", base_tree(), f"--bind-ro={source}:/src"]
            argv += ["--system-call-filter=@keyring bpf", *options]  # the filter is for Docker
            booted = subprocess.run(argv, stdout=log, stderr=log)
        assert booted.returncode == 0, console.read_text()
        self.run("systemctl", "is-system-running", "--wait")
        made = self.run("env", "PYTHONPATH=/src", "/opt/triton/bin/python", "-c", _TRITON_SLOT)
        mpirun, slot = json.loads(made)
        self.node = {"virtual_gpus": 8, "mpirun": mpirun}
        self.triton = slot | {"gpus": 2}

    def down(self):
        subprocess.run([*self._script, "down"], check=True)

    def argv(self, *command):
        return [*self._script, "exec", *map(str, command)]

    def attempt(self, *command, text=""):
        """Its standard error is part of `stdout`."""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(self.argv(*command), input=text, text=True, **output)

    def run(self, *command, text=""):
        done = self.attempt(*command, text=text)
        assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}"
        return done.stdout.strip()

    def write(self, path, text):
        self.run("install", "-D", "--mode=644", "/dev/null", path)
        self.run("dd", f"of={path}", text=text)

    def exists(self, path):
        return self.attempt("stat", path).returncode == 0

    def build_wheel(self, source, folder):
        """Returns its path."""
        pip = ("/opt/ansible/bin/pip", "wheel", "--no-deps", "--wheel-dir", folder)
        return f"{folder}/" + re.search(r"filename=(\S+)", self.run(*pip, source))[1]

    def unit(self, name):
        return self.run("systemctl", "show", "--value", "--property", name, "trtllmd")

    def journal(self):
        self.run("journalctl", "--sync")
        return self.run("journalctl", "--output=cat", "--unit=trtllmd")

    def status(self, other_than_pid=None):
        def answered():
            status = json.loads(self.attempt("trtllmctl", "status", "--json").stdout)
            return "daemon" in status and status["daemon"]["pid"] != other_than_pid and status

        return until(answered, "the daemon's answer")

    def slot(self, name):
        return next(slot for slot in self.status()["slots"] if slot["name"] == name)

    def serving(self, name):
        """Assert that a Triton slot multiplies correctly. Returns the pids of its group."""
        self.run("trtllmctl", "wait", name, "--timeout=60s")
        slot, probe = self.slot(name), inference_probe()
        url = f"http://127.0.0.1:{slot['ports']['http']}{INFER_PATH}"
        assert probe["expect"] in self.run("python3", "-c", _POST, url, probe["body"])
        assert len(slot["rank_pids"]) == 2
        return [slot["pid"], *slot["rank_pids"]]

    def processes(self):
        """Of the service user."""
        return self.attempt("pgrep", "--list-full", "--uid", "trtllmd").stdout.splitlines()
