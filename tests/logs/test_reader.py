from pathlib import Path

import pytest

from trtllmd.logs.reader import Position, before, chunks, end_of, read_from
from trtllmd.logs.writer import part_path


@pytest.fixture
def folder(tmp_path):
    for (launch, part), data in {(1, 2): b"abc", (1, 3): b"", (1, 4): b"de", (2, 0): b"f"}.items():
        Path(part_path(str(tmp_path), launch, part)).write_bytes(data)
    return str(tmp_path)


def read_all(folder, position, **options):
    read = b""
    while (step := read_from(folder, position, 2, **options))[0]:
        read, position = read + step[0], step[1]
    return read, step[1]


def test_reading_skips_deleted_and_empty_parts_and_stops_with_the_launch(folder):
    assert read_all(folder, Position(1, 0, 7)) == (b"abcde", Position(1, 4, 2))


def test_reading_can_go_on_into_later_launches(folder):
    assert read_all(folder, Position(1, 2, 1), last_launch=2) == (b"bcdef", (2, 0, 1))


def test_reading_resumes_where_it_ended(folder):
    end = end_of(folder, 1)
    with open(part_path(folder, 1, 4), "ab") as file:
        file.write(b"!")
    assert read_all(folder, end)[0] == b"!"


def test_a_launch_with_no_log_yet_reads_as_empty(tmp_path):
    folder = str(tmp_path / "absent")
    assert end_of(folder, 3) == (3, 0, 0)
    assert read_from(folder, Position(3, 0, 0), 10) == (b"", (3, 0, 0))


@pytest.mark.parametrize("size", range(1, 8))
def test_a_stretch_before_the_end_spans_parts(folder, size):
    end = end_of(folder, 1)
    assert b"".join(chunks(folder, before(folder, end, size), end)) == b"abcde"[-size:]
