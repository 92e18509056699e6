"""A server that answers with errors or NaN does not work, whatever its health route says."""

import pytest

from tests.support.memory_llm import llm
from trtllmd.plan.probe_terms import digest_of
from trtllmd.slot.health.http import Reply
from trtllmd.slot.health.numbers import has_broken_numbers

BROKEN = {
    "errors": "3 inference probes in a row failed",
    "nan-400": "its output is numerically broken (NaN)",
    "nan-500": "its output is numerically broken (NaN)",
    "nan-null": "its output is numerically broken (NaN)",
}
PAGES = {"vllm": "--page=vllm", "llama-cpp": "--page=llama"}


@pytest.mark.parametrize("runtime", PAGES)
@pytest.mark.parametrize("flaw", BROKEN)
def test_a_broken_version_does_not_replace_a_working_one(sim, serve, runtime, flaw):
    """The probe's own token moves the counters, which excuses nothing."""
    old = serve(llm(runtime, PAGES[runtime], front=9000))
    outcome = sim.reload({"a": llm(runtime, PAGES[runtime], f"--flaw={flaw}", front=9000)})
    assert BROKEN[flaw] in outcome.error
    sim.sleep(60)
    assert sim.backend.servers() == [old]


@pytest.mark.parametrize("flaw", BROKEN)
def test_a_serving_slot_that_breaks_is_restarted(sim, serve, flaw):
    serve(llm("vllm", "--page=vllm")).flaw = flaw
    sim.until(lambda: len(sim.groups("a")) > 1)
    assert sim.shown("a")["last_failure"]["cause"] == BROKEN[flaw]


@pytest.mark.parametrize("flaw", ["nonsense", "no-logprobs"])
def test_wording_is_not_judged_and_logprobs_are_not_required(sim, serve, flaw):
    serve(llm("vllm", "--page=vllm"))
    assert not sim.reload({"a": llm("vllm", "--page=vllm", f"--flaw={flaw}")}).error
    sim.respawn()
    sim.sleep(600)
    assert (sim.state("a"), len(sim.groups("a")), sim.shown("a")["warnings"]) == ("ready", 2, [])


@pytest.mark.parametrize(("flaw", "launches"), [("nan-400", 1), ("no-logprobs", 1), ("errors", 2)])
def test_an_adopted_launch_answers_only_for_the_probe_that_it_had_passed(
    sim, serve, flaw, launches
):
    server = serve(llm("vllm", "--page=vllm"))
    launch = sim.node.slots["a"].launch

    async def store_as_c751e94_did():
        launch.note_trusted_probes((digest_of(launch.spec.probes.inference),))
        await launch.stored()

    sim.wait(store_as_c751e94_did())
    sim.respawn()
    server.flaw = flaw
    sim.sleep(600)
    assert len(sim.groups("a")) == launches


@pytest.mark.parametrize(
    ("text", "is_broken"),
    [
        ('{"data": [{"embedding": [0.5, null]}]}', True),
        ('{"data": [{"embedding": [0.5, NaN]}]}', True),
        ('{"results": [{"relevance_score": null}]}', True),
        ('{"data": [{"embedding": [0.5, 0]}]}', False),
        ('{"choices": [{"text": "NaN", "logprobs": null}]}', False),
        ('{"content": [{"logprob": -1, "top_logprobs": [{"logprob": null}]}]}', False),
        ('{"text": "Out of range float values are not JSON compliant"}', False),
        ('{"data": [{"embedding": [0.5, ', False),
        ("[" * 99999, False),
    ],
    ids=range(9),
)
def test_only_what_the_model_computed_counts(text, is_broken):
    assert has_broken_numbers(Reply(0, 200, text)) is is_broken
