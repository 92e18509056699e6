import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import nobody
from tests.support.daemon import SCRIPTS
from tests.support.leaks import Marker
from tests.support.triton import find_mpi
from tests.support.waiting import until


class Demo:
    """`trtllmd demo`, with a temporary folder of its own that it must leave empty."""

    def __init__(self, folder):
        self.folder, self.marker, self.process = folder, Marker(), None
        self.shm_files = set()

    def start(self, *args, temp=None, prefix=(), unprivileged=False, **streams):
        if unprivileged:
            nobody.give(self.folder)
            prefix = [*nobody.prefix(), *prefix]
        self.process = subprocess.Popen(
            [*prefix, SCRIPTS / "trtllmd", "demo", *args],
            cwd=self.folder,
            env={**os.environ, "TMPDIR": str(temp or self.folder), "CUDA_VISIBLE_DEVICES": "0"},
            preexec_fn=self.marker.apply,
            text=True,
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, **streams},
        )
        return self.process

    def wait_for_servers(self):
        """Also notes their files in /dev/shm."""

        def mapped():
            for process in self.marker.processes():
                with contextlib.suppress(OSError):
                    maps = Path(f"/proc/{process.pid}/maps").read_text()
                    self.shm_files.update(re.findall(r"/dev/shm/[^/\s]+", maps))
            return self.shm_files

        until(mapped, "the demo's first server")

    def leftovers(self):
        files = [*self.folder.iterdir(), *filter(os.path.exists, self.shm_files)]
        return [*self.marker.processes(), *files]


@pytest.fixture
def demo():
    find_mpi(5)
    demo = Demo(Path(tempfile.mkdtemp(prefix="td-")))
    yield demo
    if demo.process:
        demo.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            demo.process.communicate(timeout=30)
    demo.marker.kill_all()
    shutil.rmtree(demo.folder)
