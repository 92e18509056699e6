import contextlib

import pytest

from trtllmd.common.errors import ConfigError
from trtllmd.common.redact import Redactor
from trtllmd.state.eventlog import MOST_EVENTS, EventLog, read_events


class AtOnce:
    def write(self, path, write):
        with contextlib.suppress(OSError):
            write()


def opened(path, redact=str):
    return EventLog(path, read_events(path), AtOnce(), redact)


def messages(path):
    return [entry.message for entry in opened(path).entries]


def test_the_next_daemon_goes_on_with_the_history(tmp_path):
    path = tmp_path / "events"
    opened(path).add("command", "stop", slot="a", uid=7)
    log = opened(path)
    log.add("daemon", "started")
    assert [(e.seq, e.slot, e.uid) for e in log.entries] == [(1, "a", 7), (2, None, None)]


def test_it_is_bounded_in_memory_and_on_disk(tmp_path):
    path = tmp_path / "events"
    log = opened(path)
    for number in range(3 * MOST_EVENTS):
        log.add("daemon", str(number))
    assert messages(path) == [str(number) for number in range(2 * MOST_EVENTS, 3 * MOST_EVENTS)]
    assert (
        len(log.entries) == MOST_EVENTS and len(path.read_bytes().splitlines()) < 1.3 * MOST_EVENTS
    )


@pytest.mark.parametrize("damage", [b'{"seq": 2, "ti', b"\xff\0\n", b"7\n", b'["format"]\n'])
def test_a_damaged_line_costs_only_itself(tmp_path, damage):
    path = tmp_path / "events"
    opened(path).add("daemon", "before")
    path.write_bytes(path.read_bytes() + damage)
    opened(path).add("daemon", "after")
    assert messages(path) == ["before", "after"]


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "events"
    path.write_text('{"format": 99}\n')
    with pytest.raises(ConfigError):
        opened(path)


def test_what_could_not_be_stored_is_stored_later(tmp_path):
    path = tmp_path / "events"
    path.mkdir()
    log = opened(path)
    log.add("daemon", "first")
    path.rmdir()
    log.add("daemon", "second")
    assert messages(path) == ["first", "second"]


def test_a_message_is_redacted_before_it_is_escaped_and_cut(tmp_path):
    log = opened(tmp_path / "events", Redactor(["hunter2" * 9]))
    log.add("daemon", "\x1b" + "x" * 980 + "hunter2" * 9)
    assert log.entries[0].message == "\\x1b" + "x" * 980 + "<redacted>"
