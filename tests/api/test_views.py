"""The model and the load, as the API and the metrics show them."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.memory_llm import LlmGroup, llm
from tests.support.simulation import slot
from trtllmd.api.metrics import NodeMetrics
from trtllmd.api.views import DaemonFacts, Views


def test_a_slot_names_its_model_as_the_config_does(sim):
    sim.backend.new_group = LlmGroup
    sim.run({"a": llm("vllm"), "b": slot()})
    assert sim.shown("a")["model"] == {"name": "org/name", "revision": None}
    assert sim.shown("b")["model"] is None


def test_the_load_is_exported_only_while_a_server_reports_it(sim):
    def exported():
        async def render():
            return NodeMetrics(sim.node, Views(sim.node, DaemonFacts(1, 0))).render().decode()

        return {
            (sample.name.removeprefix("trtllmd_slot_"), sample.labels["slot"]): sample.value
            for family in text_string_to_metric_families(sim.wait(render()))
            for sample in family.samples
            if sample.name.startswith(("trtllmd_slot_requests_", "trtllmd_slot_tokens_"))
        }

    sim.backend.new_group = LlmGroup
    sim.run({"a": llm("vllm", "--page=vllm"), "b": slot(autostart=False)})
    for _ in range(3):
        sim.group("a").submit(100)
    sim.sleep(60)
    load = sim.shown("a")["load"]
    assert load["running"] == 1 and load["queued"] >= 2 and load["tokens_per_second"] > 0
    assert exported() == {
        ("requests_running", "a"): load["running"],
        ("requests_queued", "a"): load["queued"],
        ("tokens_per_second", "a"): load["tokens_per_second"],
    }
    sim.act("stop", "a")
    assert exported() == {}
