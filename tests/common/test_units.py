import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtllmd.common.units import (
    format_duration,
    format_ranges,
    parse_duration,
    parse_ranges,
    parse_size,
)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (90, 90),
        (0.5, 0.5),
        (" 90 ", 90),
        ("500ms", 0.5),
        ("1h30m", 5400),
        ("1H 30M", 5400),
        ("1.5 hours", 5400),
        ("2 min", 120),
        ("1d", 86400),
        ("0", 0),
    ],
)
def test_durations_are_read_as_people_write_them(written, seconds):
    assert parse_duration(written) == seconds


@pytest.mark.parametrize("written", ["", "1h30", "1,5s", "5 weeks", "s", "nan", "-5s", True, [1]])
def test_an_unclear_duration_is_refused_with_examples(written):
    with pytest.raises(ValueError, match=r"is not a duration.*1h30m"):
        parse_duration(written)


@pytest.mark.parametrize("written", [-1, "-1", math.inf, math.nan, "366d", 10**400])
def test_a_duration_must_be_within_a_year(written):
    with pytest.raises(ValueError, match="out of range"):
        parse_duration(written)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        (4096, 4096),
        ("4096", 4096),
        (1e6, 10**6),
        ("512 B", 512),
        ("100MiB", 100 * 2**20),
        ("2G", 2 * 2**30),
        ("2Gi", 2 * 2**30),
        ("2gb", 2 * 10**9),
        ("1.5 KiB", 1536),
    ],
)
def test_sizes_count_in_1024s_unless_they_end_in_a_plain_b(written, size):
    assert parse_size(written) == size


@pytest.mark.parametrize("written", ["", "G", "1,5G", 1.5, -1, math.inf, math.nan, "9999P", False])
def test_a_bad_size_is_refused(written):
    with pytest.raises(ValueError, match=r"not a size|out of range"):
        parse_size(written)


@pytest.mark.parametrize(
    ("written", "numbers"),
    [("0-3,6", [0, 1, 2, 3, 6]), ("3, 1", [3, 1]), ("0 - 1 4\n", [0, 1, 4]), ("", [])],
)
def test_ranges_keep_their_order(written, numbers):
    assert parse_ranges(written) == numbers


@pytest.mark.parametrize(
    ("written", "cause"),
    [("3-0", "backwards"), ("-1", "not a number"), ("0-999999999", "too far"), ("²", "not a")],
)
def test_a_bad_range_names_its_fault(written, cause):
    with pytest.raises(ValueError, match=cause):
        parse_ranges(written)


@given(st.lists(st.integers(0, 40)))
def test_what_is_shown_as_ranges_reads_back(numbers):
    assert parse_ranges(format_ranges(numbers)) == numbers


@given(st.integers(0, 3599))
def test_what_is_shown_as_a_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@given(st.text("0123456789.,- smhdkgibe") | st.text() | st.floats() | st.integers())
def test_any_input_gives_a_usable_number_or_a_value_error(value):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_duration(value) < math.inf
    with contextlib.suppress(ValueError):
        assert 0 <= parse_size(value) <= 2**60
    with contextlib.suppress(ValueError):
        assert all(0 <= number <= 65535 for number in parse_ranges(str(value)))
