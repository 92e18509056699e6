"""Finds numerically broken output in a reply of OpenAI's API. Wording is never judged. No I/O."""

import json
import math

from trtllmd.slot.health.http import Reply

# These hold what the model computed. The alternatives in `top_logprobs` may be minus infinity.
_COMPUTED = {"logprob", "token_logprobs", "embedding", "relevance_score", "probs"}
# Python's JSON encoder raises this for a NaN, and the server passes it on as a 400 or a 500.
_REFUSED = "Out of range float values are not JSON compliant"


def has_broken_numbers(reply: Reply) -> bool:
    """Returns whether the reply shows a NaN. Encoders that don't refuse one write it as null."""
    if not reply.ok:
        return _REFUSED in reply.text
    try:
        return _is_broken(json.loads(reply.text))
    except (ValueError, RecursionError):
        return False


def _is_broken(value: object, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(_is_broken(one, name) for name, one in value.items() if name != "top_logprobs")
    if isinstance(value, list):
        return any(_is_broken(one, key) for one in value)
    is_no_number = value is None or (isinstance(value, float) and not math.isfinite(value))
    return is_no_number and key in _COMPUTED
