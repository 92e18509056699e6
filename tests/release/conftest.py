"""A venv into which a test installs a released commit, and then the working tree over it."""

import functools
import io
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED = "c751e94"  # It stores format 2, and a live upgrade from it is promised.
FIRST_RELEASE = "26e22b9"  # It stores format 1.
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "trtllmd")


def pip(*args):
    argv = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *args]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def wheel_of(tree):
    pip("wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tree, tree)
    return next(tree.glob("*.whl"))


def extract(commit, tree):
    if not shutil.which("git"):
        pytest.skip("no git")
    archive = subprocess.run(["git", "archive", commit, *SOURCES], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {commit} is not in this checkout: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(tree)


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """Gives the wheel of a commit, or with None that of the working tree."""

    @functools.cache
    def build(commit):
        tree = tmp_path_factory.mktemp("wheel")  # A build leaves files beside its source.
        if commit:
            extract(commit, tree)
        else:
            for name in SOURCES:
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, tree / name)
        return wheel_of(tree)

    return build


class Installation:
    """It borrows the libraries of the tests' own venv."""

    def __init__(self, folder, wheels, commit):
        self.folder, self._wheels, self._commit = folder, wheels, commit
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def released(self):
        self._install(self._wheels(self._commit))

    def working_tree(self):
        self._install(self._wheels(None))

    def _install(self, wheel):
        options = ["--no-deps", "--no-index", "--force-reinstall"]
        pip("--python", self.folder / "bin/python", "install", *options, wheel)


@pytest.fixture
def commit():
    """Names the release that a test begins on. Parametrize it to begin on another."""
    return RELEASED


@pytest.fixture
def install(node, wheels, commit):
    """`node` runs the commands of this venv, which holds the released commit at first."""
    installation = Installation(node.folder / "venv", wheels, commit)
    installation.released()
    node.scripts = installation.folder / "bin"
    return installation
