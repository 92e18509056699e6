import subprocess
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.triton import find_mpi
from trtllmd.logs.lines import LONGEST_LINE, Line, LineParser, parse


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"plain\n\n", [(None, "plain"), (None, "")]),
        (b"[1,0]<stdout>:a\n[1,12]<stderr>:  b\n", [(0, "a"), (12, "  b")]),
        (b"[1,0]<stdout>: a\n[1,1]<stderr>:   b\n", [(0, "a"), (1, "  b")]),
        (b"[prterun-host-7@1,3]<stdout>: a\n", [(3, "a")]),
        (b"[2,1]<stdout>:spawned\n[x@2,0]<stdout>:too\n", [(None, "spawned"), (None, "too")]),
        (b"[1,0]<stderr>:a:[1,0]<stderr>: b[1,0]<stderr>:\n", [(0, "a: b")]),
        (b"[1,0]<stdout>:a[1,1]<stdout>:x\n[1,0]<stdout>:b\n", [(1, "x"), (0, "ab")]),
        (b"[1,0]<stdout>:a[1,0]<stderr>:x\n[1,0]<stdout>:b\n", [(0, "x"), (0, "ab")]),
        (b"[1,0]<stdout>:\xc3[1,1]<stdout>:x\n[1,0]<stdout>:\xa9\n", [(1, "x"), (0, "é")]),
        (b"---\n\0[1,1]<stderr>: \0", [(None, "---")]),
        (b"bad \xff\r\n\x1b[1;31mred\x1b[0m", [(None, "bad \ufffd"), (None, "red")]),
        (b"shape [1,0] <stdout>: [1,0]<other>:\n", [(None, "shape [1,0] <stdout>: [1,0]<other>:")]),
    ],
)
def test_lines_are_given_back_to_their_ranks(raw, expected):
    assert parse(raw) == expected


PIECES = st.sampled_from(
    [b"[1,0]<stdout>:", b"[1,1]<stderr>: ", b"[n@2,0]<stdout>:", b"[", b"1,", b"]<std", b"\n", b" "]
) | st.sampled_from([b"\0", "é€".encode() * 3000, b"x" * (LONGEST_LINE - 5)])


@given(st.lists(PIECES | st.binary(max_size=4), max_size=20).map(b"".join), st.integers(1, 20000))
def test_how_the_bytes_are_split_changes_nothing(raw, size):
    size = max(size, len(raw) // 300)
    parser = LineParser()
    lines = [line for at in range(0, len(raw), size) for line in parser.feed(raw[at : at + size])]
    assert lines + parser.flush() == parse(raw)


@given(st.lists(st.tuples(st.integers(0, 3), st.text("ab é[]\n", min_size=1))), st.booleans())
def test_each_rank_gets_back_what_it_wrote(writes, spaced):
    writes = [(0, "first\n"), *writes, *((rank, "end\n") for rank in range(4))]
    raw = "".join(
        f"[1,{rank}]<stdout>:{' ' * spaced}{part}"
        for rank, text in writes
        for part in text.splitlines(keepends=True)
    )
    lines = parse(raw.encode())
    for rank in range(4):
        wrote = "".join(text for writer, text in writes if writer == rank)
        assert [line.text for line in lines if line.rank == rank] == wrote.splitlines()


def test_a_long_line_comes_in_pieces_of_whole_characters():
    lines = parse(b"[1,2]<stdout>:" + "€".encode() * 20000 + b"\n")
    assert "".join(line.text for line in lines) == "€" * 20000
    assert {line.rank for line in lines} == {2}
    assert max(len(line.text.encode()) for line in lines) <= LONGEST_LINE


@pytest.mark.parametrize("tagged", [False, True])
def test_memory_is_bounded_when_no_line_ever_ends(tagged):
    parser = LineParser()
    tracemalloc.start()
    for rank in range(10_000):
        parser.feed(b"[1,%d]<stdout>:" % rank * tagged + b"x" * 1000)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1_000_000


@pytest.mark.parametrize("major", [4, 5])
def test_the_tags_of_a_real_mpirun(major):
    script = 'printf "rank "; sleep 0.1; printf "$OMPI_COMM_WORLD_RANK\\n  indented\\n"'
    flags = ["--allow-run-as-root", "--oversubscribe", "--tag-output", "-n", "2"]
    raw = subprocess.check_output([find_mpi(major).mpirun, *flags, "sh", "-c", script])
    assert sorted(parse(raw)) == [
        Line(rank, text) for rank in (0, 1) for text in ("  indented", f"rank {rank}")
    ]
