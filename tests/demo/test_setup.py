"""What the demo needs, and what it says when that is missing."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
import tomli
from hypothesis import given
from hypothesis import strategies as st

from tests.support.triton import find_mpi
from trtllmd.common.toml import config_text
from trtllmd.demo import triton
from trtllmd.demo.weights import SIZE, product


@pytest.mark.parametrize("missing", ["nvidia-pytriton", "openmpi", "mpi4py"])
def test_a_missing_package_names_the_extra(monkeypatch, tmp_path, missing):
    find_mpi(5)
    real = metadata.distribution
    monkeypatch.setattr(metadata, "distribution", lambda n: real("no-such" if n == missing else n))
    with pytest.raises(triton.DemoError, match=rf"{missing} is not installed.*\[demo\]"):
        triton.slot_settings(tmp_path, triton.find_mpi())


def test_a_python_without_libpython_is_refused_before_triton_can_hang(monkeypatch, tmp_path):
    monkeypatch.setattr(triton, "_PYTHON", "3.99")
    with pytest.raises(triton.DemoError, match=r"apt install libpython3\.99"):
        triton.slot_settings(tmp_path, find_mpi(5))


def test_a_python_too_new_for_the_stubs_is_told_which_to_use(monkeypatch, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libpython3.99.so.1.0").touch()
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(triton, "_PYTHON", "3.99")
    with pytest.raises(triton.DemoError, match=r"PYTHON=python3\.13"):
        triton.slot_settings(tmp_path / "demo", find_mpi(5))


def test_triton_cannot_change_the_installed_stub_through_a_link(tmp_path):
    triton.slot_settings(tmp_path, find_mpi(5))
    stub = tmp_path / "backends" / "python" / "triton_python_backend_stub"
    assert (stub.is_symlink(), stub.stat().st_nlink) == (False, 1)


def test_the_libraries_beside_libpython_stay_off_the_loaders_path(monkeypatch, tmp_path):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    env = triton.slot_settings(tmp_path, find_mpi(5))["env"]
    assert sysconfig.get_config_var("LIBDIR") not in env["LD_LIBRARY_PATH"].split(":")


def test_a_stub_gets_this_pythons_library_in_place_of_the_wheels_copy(monkeypatch, tmp_path):
    ours = tmp_path / "lib" / "libpython3.13.so.1.0"
    ours.parent.mkdir()
    ours.touch()
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: str(ours.parent))
    monkeypatch.setattr(triton, "_PYTHON", "3.13")
    env = triton.slot_settings(tmp_path / "demo", find_mpi(5))["env"]
    folders = map(Path, env["LD_LIBRARY_PATH"].split(":"))
    first = next(found for one in folders for found in one.glob("libpython3-*.13.so.1.0"))
    assert first.resolve() == ours


def test_no_rank_could_give_the_answer_alone():
    for rank in (0, 1):
        assert product([int(row % 2 == rank) for row in range(SIZE)]) != product([1] * SIZE)


@given(name=st.text(), key=st.text(), value=st.text() | st.lists(st.text()) | st.booleans())
def test_any_text_stays_text_in_the_config(name, key, value):
    slots = {name: {"env": {key: value}}}
    assert tomli.loads(config_text({}, {}, slots))["slots"] == slots
