"""What a group of this host remembers of its processes."""

import asyncio
import os

from trtllmd.groups.base import GroupId, ProcessId
from trtllmd.groups.local import LocalGroup
from trtllmd.groups.shim_files import StatusReader
from trtllmd.host import procfs


def test_a_stubs_environment_is_read_until_it_has_shown_and_then_no_more(monkeypatch, tmp_path):
    answers = iter([{"": ""}, {"LD_LIBRARY_PATH": "/usr/lib"}])
    reads = []

    def environment(pid):
        reads.append(pid)
        return next(answers, {})

    monkeypatch.setattr(procfs, "environment", environment)
    identity = GroupId(boot_id="", shim_pid=1, shim_start=0, token=1, status_file=os.devnull)
    group = LocalGroup(identity, StatusReader(os.devnull, None))
    for start in (5, 5, 5, 5, 6):  # The last is a later stub with the same pid.
        asyncio.run(group.note_unpacked([ProcessId(42, start)], str(tmp_path), 0))
    assert reads == [42, 42, 42]
