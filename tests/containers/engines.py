"""Real engines of the tests' own, each with the image IMAGE. Only inside sandbox.sh."""

import contextlib
import json
import os
import pwd
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from tests.containers.downloads import IMAGE_TAR, PODMAN_5
from tests.support import nobody
from tests.support.waiting import until

IMAGE = "localhost/lab"
CHECKOUT = Path(__file__).parents[2]
# The venv's Python, the servers of the tests, and Triton.
MOUNTS = [f"{path}:ro" for path in {sys.base_prefix, sys.prefix, str(CHECKOUT)} - {"/usr"}]
# Like NVIDIA's, it sets the environment up and runs its arguments.
ENTRY_POINT = ["/usr/bin/env", "FROM_ENTRY_POINT=yes"]
# NVIDIA's hook would add the devices. This one only notes which it was asked for.
_HOOK = """#!/bin/sh
bundle=$(sed -n 's/.*"bundle":"\\([^"]*\\)".*/\\1/p')
grep -o 'NVIDIA_VISIBLE_DEVICES=[^"]*' "$bundle/config.json" >{folder}/hook-saw
"""


class Engine:
    unprivileged = False  # the daemon must run as nobody

    def __init__(self, folder):
        self.folder = folder
        folder.chmod(0o755)

    def __call__(self, *words, **options):
        argv = [*(nobody.prefix() if self.unprivileged else ()), *self.argv, *map(str, words)]
        done = subprocess.run(argv, capture_output=True, text=True, cwd="/", **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def load(self):
        changes = ["ENV PATH=/usr/sbin:/usr/bin", f"ENTRYPOINT {json.dumps(ENTRY_POINT)}"]
        with IMAGE_TAR.open("rb") as tar:
            self("import", *(f"--change={change}" for change in changes), "-", IMAGE, stdin=tar)

    def derive(self, tag, *changes):
        """A new image under this tag. Returns its id."""
        base = self("create", "--network=none", IMAGE, "true")
        self("commit", *(f"--change={change}" for change in changes), base, tag)
        self("rm", base)
        return "sha256:" + self("image", "inspect", "--format={{.Id}}", tag).rpartition(":")[2]

    def trust(self, registry):
        """In the sandbox's /etc, the only file that conda-forge's Podman 5.8.2 reads for a pull.
        Docker trusts loopback by itself."""
        text = f'[[registry]]\nlocation = "{registry}"\ninsecure = true\n'
        with open("/etc/containers/registries.conf", "a") as file:
            file.write(text)

    def containers(self):
        return self("ps", "--all", "--format={{.Names}}").split()


class Docker(Engine):
    kind = "docker"

    def start(self, *options):
        folder = self.folder
        self.argv = ["docker", f"--host=unix://{folder}/socket"]
        hook = folder / "nvidia-container-runtime-hook"
        hook.write_text(_HOOK.format(folder=folder))
        hook.chmod(0o755)
        (folder / "daemon.json").write_text("{}")
        places = {
            "config-file": "daemon.json",
            "data-root": "data",
            "exec-root": "x",
            "pidfile": "p",
        }
        with (folder / "log").open("a") as log:
            self.daemon = subprocess.Popen(
                [
                    *("dockerd", self.argv[1], "--bridge=none", "--group=nogroup"),
                    *("--iptables=false", "--ip6tables=false", "--ip-forward=false"),
                    *(f"--{option}={folder / name}" for option, name in places.items()),
                    *(options or ["--live-restore"]),
                ],
                stdout=log,
                stderr=log,
                env={**os.environ, "PATH": f"{folder}:/usr/sbin:/usr/bin"},
            )
        answers = [*self.argv, "ps"]
        until(lambda: subprocess.run(answers, capture_output=True).returncode == 0, "dockerd")

    def stop(self):
        self.daemon.terminate()
        self.daemon.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class Podman(Engine):
    """Version 5, as root."""

    kind = "podman"

    def start(self):
        self._configure(PODMAN_5 / "bin", "runc", PODMAN_5 / "lib/podman")

    def stop(self):
        subprocess.run(["umount", self.folder / "root/overlay"], capture_output=True)

    def _configure(self, programs, runtime, helpers, *variables):
        folder, processes = self.folder, resource.getrlimit(resource.RLIMIT_NPROC)[1]
        (folder / "containers.conf").write_text(f"""
            [containers]
            default_ulimits = ["nproc={processes}:{processes}"]  # or it asks for more than that
            [engine]
            cgroup_manager = "cgroupfs"
            events_logger = "file"
            lock_type = "file"
            tmp_dir = "{folder}/tmp"
            runtime = "{runtime}"
            conmon_path = ["{programs}/conmon"]
            helper_binaries_dir = ["{helpers}", "/usr/bin"]
            [network]
            network_config_dir = "{folder}/net"
        """)
        self.argv = [
            *("env", f"CONTAINERS_CONF={folder}/containers.conf", *variables),
            *(f"{programs}/podman", f"--root={folder}/root", f"--runroot={folder}/run"),
            "--storage-driver=overlay",
        ]


class RootlessPodman(Podman):
    """Debian's version 4, as nobody."""

    unprivileged = True

    def start(self):
        for name in ("subuid", "subgid"):
            Path("/etc", name).write_text("nobody:200000:65536\n")
        (home := self.folder / "home").mkdir()
        variables = (f"HOME={home}", f"XDG_RUNTIME_DIR={home}")
        self._configure("/usr/bin", "crun", "/usr/lib/podman", *variables)
        user = pwd.getpwnam("nobody")
        for path in (self.folder, home):
            shutil.chown(path, user.pw_uid, user.pw_gid)

    def stop(self):
        self("system", "migrate")  # it ends the pause process
