"""The rules of docs/architecture.md that a tool can check."""

import ast
import inspect
import subprocess
import sys

import pytest

from tests.support import canned
from tests.support.memory import MemoryBackend, MemoryGroup, MemoryProxy
from tests.test_imports import ROOT, imported_names
from trtllmd.api import answers
from trtllmd.diagnose.failures import Failure
from trtllmd.groups.base import Backend, Group
from trtllmd.node.fronts.process import Proxy
from trtllmd.state.eventlog import Event

SUPERVISOR = ("diagnose", "state", "slot", "node", "api")


def sources(*packages):
    paths = (path for package in packages for path in (ROOT / package).rglob("*.py"))
    return {str(path.relative_to(ROOT)): path.read_text() for path in paths}


def foreign_writes(source):
    """Assignments to a field, or to an item of a field, of anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            while isinstance(node, ast.Subscript):
                node = node.value
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                yield ast.unparse(node)


def test_no_object_writes_the_fields_of_another():
    found = sources("state", "slot", "node", "api")
    del found["api/bundle.py"]  # tarfile's headers can be filled in no other way
    assert {name: writes for name in found if (writes := [*foreign_writes(found[name])])} == {}


def test_that_check_sees_each_form_of_write():
    source = "a.b = 1; self.c.d |= 2; self.e.f[0] = 3; del g.h[0]; self.own = self.too[0] = 4"
    assert set(foreign_writes(source)) == {"a.b", "self.c.d", "self.e.f", "g.h"}


def test_nothing_above_groups_asks_the_kernel():
    below = ("trtllmd.host", "trtllmd.groups.local", "psutil")
    for name, source in sources(*SUPERVISOR).items():
        assert not [one for one in imported_names(source) if one.startswith(below)], name
    assert [name for name, source in sources(*SUPERVISOR).items() if "/proc/" in source] == []


@pytest.mark.parametrize(
    ("protocol", "fake"), [(Group, MemoryGroup), (Backend, MemoryBackend), (Proxy, MemoryProxy)]
)
def test_the_fakes_have_the_methods_of_their_protocols(protocol, fake):
    for name, method in inspect.getmembers(protocol, inspect.isfunction):
        if not name.startswith("_"):
            ours = getattr(fake, name)
            assert [*inspect.signature(ours).parameters] == [*inspect.signature(method).parameters]
            assert inspect.iscoroutinefunction(ours) == inspect.iscoroutinefunction(method), name


def test_no_record_is_copied_unchecked():
    assert [name for name, source in sources(".").items() if "model_copy" in source] == []


@pytest.mark.slow
def test_mypy_sees_a_misspelt_field(tmp_path):
    (tmp_path / "wrong.py").write_text(
        "from trtllmd.api.answers import SlotJson\n"
        "from trtllmd.common.record import changed\n"
        "from trtllmd.state.records import NodeState\n"
        "def f(state: NodeState, slot: SlotJson) -> None:\n"
        "    changed(state, stopped=(slot['name'],))\n"
        "    changed(state, stoped=())\n"
        "    changed(state, stopped=7)\n"
        "    slot['naem']\n"
    )
    argv = [sys.executable, "-m", "mypy", "--strict", tmp_path / "wrong.py"]
    said = subprocess.run(argv, cwd=ROOT.parent, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in said.splitlines() if ": error:" in line] == [*"678"]


@pytest.mark.parametrize(("record", "answer"), [(Failure, "FailureJson"), (Event, "EventJson")])
def test_a_record_that_is_sent_whole_has_the_fields_of_its_answer(record, answer):
    assert set(record.model_fields) == set(getattr(answers, answer).__annotations__)


def test_canned_answers_hold_only_real_fields():
    assert set(canned.slot()) <= set(answers.SlotJson.__annotations__)
    assert set(canned.status()["daemon"]) <= set(answers.DaemonJson.__annotations__)
    assert set(canned.failure()) <= set(answers.FailureJson.__annotations__)
    assert set(canned.event("")) <= set(answers.EventJson.__annotations__)
