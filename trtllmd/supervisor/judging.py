"""What a probe's reply says about a server. No I/O."""

from collections import deque
from enum import Enum, auto
from itertools import pairwise

from trtllmd.diagnose.signatures import Signature
from trtllmd.runtimes.spec import InferenceProbe
from trtllmd.supervisor.probes import Reply

_WINDOW = 100
_FLAPS = 3
_WRONG_ROUTE = (401, 403, 404, 405)
_TOO_MANY_REQUESTS = 429


class Outcome(Enum):
    PASSED = auto()
    FAILED = auto()
    BUSY = auto()
    REJECTED = auto()  # the probe is at fault, not the server
    UNKNOWN = auto()


def judge_liveness(reply: Reply) -> Outcome:
    """Triton says "not ready" with a 400, so only a few codes blame the probe."""
    if reply.status in _WRONG_ROUTE or 300 <= (reply.status or 0) < 400:
        return Outcome.REJECTED
    return _plainly(reply)


def judge_inference(
    reply: Reply, probe: InferenceProbe, signature: Signature | None, *, has_passed: bool
) -> Outcome:
    """`signature` is the one that the reply's body matches."""
    if reply.status in (None, _TOO_MANY_REQUESTS):
        return _plainly(reply)
    if reply.ok and (probe.expect or "") in reply.text:
        return Outcome.PASSED
    if signature and signature.probe:  # older Tritons answer 400 even for a dead stub
        return Outcome.FAILED
    malformed = 300 <= (reply.status or 0) < 500 or (signature and signature.notice)
    # Until our own guess has worked once, an error may as well be ours.
    return Outcome.REJECTED if malformed or (probe.guessed and not has_passed) else Outcome.FAILED


def _plainly(reply: Reply) -> Outcome:
    if reply.our_fault:
        return Outcome.UNKNOWN
    if reply.status == _TOO_MANY_REQUESTS:
        return Outcome.BUSY
    return Outcome.PASSED if reply.ok else Outcome.FAILED


class Tally:
    """The recent results of one probe."""

    def __init__(self) -> None:
        self.streak = 0  # failures in a row
        self.has_passed = False
        self._failed: deque[bool] = deque(maxlen=_WINDOW)

    def add(self, outcome: Outcome) -> None:
        if outcome is Outcome.UNKNOWN:
            return
        self.streak = self.streak + 1 if outcome is Outcome.FAILED else 0
        self.has_passed |= outcome is Outcome.PASSED
        self._failed.append(outcome is Outcome.FAILED)

    @property
    def flapping(self) -> tuple[int, int] | None:
        """How many failed of how many, if it keeps failing and recovering."""
        recoveries = sum(before and not after for before, after in pairwise(self._failed))
        return (sum(self._failed), len(self._failed)) if recoveries >= _FLAPS else None
