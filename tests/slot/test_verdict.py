import pytest

from trtllmd.diagnose.signatures import load_signatures
from trtllmd.slot.health.http import Reply
from trtllmd.slot.health.verdict import Tally, Verdict, if_working, judge_inference, judge_liveness

PASSED, FAILED, BUSY, REJECTED, UNKNOWN = Verdict
SIGNATURES = load_signatures([])
REFUSED, TIMEOUT = Reply(0, text="connection refused"), Reply(5, timed_out=True)
DEAD_STUB = '{"error":"Stub process \'m_0\' is not healthy."}'


@pytest.mark.parametrize(
    ("reply", "trusted", "untrusted"),
    [
        (Reply(0, 200), PASSED, PASSED),
        (Reply(5, 200, timed_out=True), PASSED, PASSED),
        (Reply(0, 400), FAILED, REJECTED),
        (Reply(0, 500), FAILED, REJECTED),
        (Reply(0, 404), REJECTED, REJECTED),
        (Reply(0, 401), REJECTED, REJECTED),
        (Reply(0, 307), REJECTED, REJECTED),
        (Reply(0, 429), BUSY, BUSY),
        (REFUSED, FAILED, FAILED),
        (TIMEOUT, FAILED, FAILED),
        (Reply(0, text="too many open files", our_fault=True), UNKNOWN, UNKNOWN),
    ],
)
def test_liveness(reply, trusted, untrusted):
    assert [judge_liveness(reply, trusted=how) for how in (True, False)] == [trusted, untrusted]


@pytest.mark.parametrize(
    ("reply", "expect", "trusted", "untrusted"),
    [
        (Reply(0, 200), None, PASSED, PASSED),
        (Reply(0, 200, "is 42"), "42", PASSED, PASSED),
        (Reply(0, 200, "is 41"), "42", FAILED, REJECTED),
        (Reply(0, 500, "oops 42"), "42", FAILED, REJECTED),
        (Reply(0, 501, "not for this model"), None, REJECTED, REJECTED),
        (Reply(0, 422, "no such field"), None, REJECTED, REJECTED),
        (Reply(0, 429), None, BUSY, BUSY),
        (REFUSED, None, FAILED, FAILED),
        (TIMEOUT, None, FAILED, FAILED),
        (Reply(0, 400, DEAD_STUB), None, FAILED, FAILED),
        # Streams
        (Reply(0, 200, f"data: {DEAD_STUB}"), None, FAILED, FAILED),
        (Reply(0, 200, 'data: {"text":"an illegal memory access is"}'), None, PASSED, PASSED),
        (Reply(5, 200, "data: 42", timed_out=True), "42", PASSED, PASSED),
        (Reply(5, 200, "data: 1", timed_out=True), None, PASSED, PASSED),
        (Reply(5, 200, ": ping", timed_out=True), "42", FAILED, FAILED),
        (Reply(5, 200, "", timed_out=True), None, FAILED, FAILED),
    ],
)
def test_inference(reply, expect, trusted, untrusted):
    signature = SIGNATURES.match(reply.text)
    found = [judge_inference(reply, expect, signature, trusted=how) for how in (True, False)]
    assert found == [trusted, untrusted]


@pytest.mark.parametrize(
    ("status", "error"),
    [  # as Triton 2.51 gives them
        (500, "failed to parse the request JSON buffer: Missing a name for object member. at 1"),
        (500, "Unable to parse 'data': Shape does not match true shape of 'data' field"),
        (500, "failed to get request params.: attempt to get members for non-object"),
        (500, "attempt to get members for non-object"),
        (501, "HTTP end point doesn't support models with decoupled transaction policy"),
        (503, "Request for unknown model: 'stream' version 1 is not at ready state"),
    ],
)
def test_a_server_error_that_blames_the_request_is_a_bad_probe(status, error):
    reply = Reply(0, status, f'{{"error":"{error}"}}')
    assert judge_inference(reply, None, SIGNATURES.match(reply.text), trusted=True) is REJECTED


@pytest.mark.parametrize(
    ("reply", "is_sound", "verdict"),
    [
        (TIMEOUT, True, BUSY),
        (Reply(0, 503), True, BUSY),
        (Reply(0, 500), False, REJECTED),
        (Reply(0, 500), True, FAILED),
        (Reply(0, 200, "wrong"), False, FAILED),
        (REFUSED, False, FAILED),
    ],
)
def test_what_other_work_excuses(reply, is_sound, verdict):
    assert if_working(reply, is_sound=is_sound) is verdict


def tally_of(*verdicts):
    tally = Tally()
    for verdict in verdicts:
        tally.add(verdict)
    return tally


def test_a_streak_ends_with_any_sign_of_life_but_not_with_our_own_trouble():
    assert tally_of(FAILED, UNKNOWN, FAILED).streak == 2
    assert [tally_of(FAILED, sign, FAILED).streak for sign in (PASSED, BUSY, REJECTED)] == [1] * 3


def test_flapping_needs_three_recoveries_and_is_forgotten():
    blip = (FAILED, FAILED, PASSED, PASSED, PASSED)
    assert tally_of(*blip * 2).flapping is None
    assert tally_of(*blip * 3).flapping == (6, 15)
    assert tally_of(*blip * 3, *[PASSED] * 100).flapping is None
