"""HAProxy's files on a disk that takes no new one."""

import errno

import pytest

from trtllmd.front import files


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Holds a text, and after that the disk is full."""

    def no_space(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files.update(tmp_path / "map", "first\n")
    monkeypatch.setattr(files.tempfile, "mkstemp", no_space)
    return tmp_path / "map"


def test_a_file_grows_and_shrinks_within_its_room(path):
    size = path.stat().st_size
    for text in ("server\n" * 1000, "one"):
        files.update(path, text)
        assert (path.read_text().split(), path.stat().st_size) == (text.split(), size)


def test_a_text_that_does_not_fit_leaves_the_file_whole(path):
    with pytest.raises(OSError, match="No space"):
        files.update(path, "x" * (path.stat().st_size + 1))
    assert path.read_text().split() == ["first"]
