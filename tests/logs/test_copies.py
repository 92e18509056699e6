"""The copies of a slot write to one folder at the same time."""

import pytest

from trtllmd.logs.bookmarks import put_starts, slots_in, starts_of
from trtllmd.logs.follower import EveryLaunch, Follower
from trtllmd.logs.kept import hand_over, spare
from trtllmd.logs.reader import Position
from trtllmd.logs.writer import LogWriter, log_parts, marked_launches


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path)


def drain(follower, running):
    texts = []
    while (lines := follower.read(running)) is not None:
        texts += [line.text for line in lines]
    return texts


def test_later_launches_spare_one_that_runs_and_rotation_stays_bounded(folder):
    serving = LogWriter(folder, 1, 4, keep=1)
    for launch in range(2, 9):
        serving.write(b"one\n")
        spare(folder, [1], launch)
        LogWriter(folder, launch, 4, keep=1).write(b"bad\n")
    assert log_parts(folder) == [(1, 5), (1, 6), (7, 0), (8, 0)]
    hand_over(folder, 1, [])
    LogWriter(folder, 9, 4, keep=1)
    assert log_parts(folder) == [(8, 0), (9, 0)]


def test_a_start_drops_the_marks_that_a_reboot_left_but_not_those_of_a_later_start(folder):
    spare(folder, [1, 2, 4], 5)
    spare(folder, [2], 4)
    assert marked_launches(folder) == {2, 4}


def test_current_goes_back_to_the_newest_part_that_is_still_written(folder, tmp_path):
    LogWriter(folder, 1, 4, keep=9).write(b"one\ntwo\n")
    LogWriter(folder, 2, 4, keep=9).write(b"bad\n")
    hand_over(folder, 2, [1, 3])  # launch 3 has yet to open its log
    assert (tmp_path / "current.log").read_bytes() == b"two\n"


def test_every_launch_is_read_once_also_by_a_reader_that_takes_over(folder):
    serving, reader = LogWriter(folder, 1, 99, 9), EveryLaunch(folder, [(0, 0, 0)])
    serving.write(b"one\n")
    LogWriter(folder, 2, 99, 9).write(b"bad\nlast words")
    new = LogWriter(folder, 3, 99, 9)
    new.write(b"new\n")
    assert drain(reader, [1, 3]) == ["one", "bad", "last words", "new"]

    bookmarks = {"other": (7, 0, 0), "a/2": (2, 0, 0)}
    put_starts(bookmarks, "a", reader.positions)
    assert bookmarks == {"other": (7, 0, 0), "a": (3, 0, 4), "a/1": (1, 0, 4)}
    assert slots_in(bookmarks) == ["other", "a"]
    serving.write(b"two\n")
    new.write(b"more\n")
    reader = EveryLaunch(folder, starts_of(bookmarks, "a"))
    assert (drain(reader, [3]), reader.positions) == (["two", "more"], [(3, 0, 9)])


def test_a_launch_that_has_ended_is_read_before_its_successor(folder):
    LogWriter(folder, 1, 10**6, 9).write(b"old\n" * 10_000)
    LogWriter(folder, 2, 10**6, 9).write(b"new\n")
    assert drain(EveryLaunch(folder, [(1, 0, 0)]), [2]) == ["old"] * 10_000 + ["new"]


def test_a_copy_that_is_still_starting_is_not_passed_over(folder):
    reader = EveryLaunch(folder, [(1, 0, 0)])
    spare(folder, [2], 3)
    LogWriter(folder, 3, 99, 9).write(b"quick\n")
    assert drain(reader, [3]) == ["quick"]
    LogWriter(folder, 2, 99, 9).write(b"slow\n")
    assert drain(reader, [2, 3]) == ["slow"]


def test_a_reader_can_begin_at_the_end_of_each_launch(folder):
    logs = [LogWriter(folder, launch, 99, 9) for launch in (1, 2)]
    reader = EveryLaunch(folder, [(1, -1, 0), (2, -1, 0)])
    for text, wanted in ((b"before\n", []), (b"after\n", ["after", "after"])):
        for log in logs:
            log.write(text)
        assert drain(reader, [1, 2]) == wanted


def test_a_follower_stops_at_a_running_launch_that_has_said_nothing_yet(folder):
    follower, quiet = Follower.at(folder, Position(1, 0, 0)), LogWriter(folder, 2, 99, 9)
    LogWriter(folder, 3, 99, 9).write(b"bad\n")
    assert drain(follower, [2]) == []
    quiet.write(b"hello\n")
    assert drain(follower, [2]) == ["hello"]
