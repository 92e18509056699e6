"""A server's API key and the operator's headers reach the probes, and nothing else."""

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.simulation import slot
from trtllmd.slot.health.client import headers_for

KEY = "sesame-1234"
PROBED = {"inference": {"path": "/infer"}}


class Guarded(LlmGroup):
    def __init__(self, *args):
        super().__init__(*args)
        self.flags["api-key"] = KEY


def start(sim, settings):
    sim.backend.new_group = Guarded
    sim.start({"a": settings})
    sim.sleep(5)
    return sim.shown("a")["warnings"]


@pytest.mark.parametrize(
    "settings",
    [
        llm("vllm", "--api-key", KEY, "second"),
        llm("vllm", env={"VLLM_API_KEY": KEY}),
        llm("vllm", env_file="env"),
        llm("vllm", "--config", "options.yaml"),
        llm("sglang", f"--api-key={KEY}"),
        llm("llama-cpp", env={"LLAMA_API_KEY": f"{KEY},second"}),
        llm("llama-cpp", "--api-key-file", "keys"),
        llm("llama-cpp", env={"LLAMA_ARG_API_KEY_FILE": "keys"}),
        llm("vllm", "--api-key", "ses{name}me-1234"),
        slot("--api-key", KEY, health=PROBED),
        slot("--api_key", KEY, health=PROBED),
        slot(env_file="env", health=PROBED),
        slot('exec serve --api-key "$MINE"', env={"MINE": KEY}, health=PROBED),
        slot(
            env={"MINE": KEY}, health={**PROBED, "headers": {"Authorization": "Bearer {env.MINE}"}}
        ),
        llm("vllm", "--api-key=wrong", health={"headers": {"Authorization": f"Bearer {KEY}"}}),
    ],
)
def test_the_key_is_found_wherever_the_server_finds_it(sim, settings):
    (sim.folder / "env").write_text(f"VLLM_API_KEY={KEY}\n")
    (sim.folder / "options.yaml").write_text(f"api-key:\n  - {KEY}\n")
    (sim.folder / "keys").write_text(f"\n{KEY}\nsecond\n")
    assert start(sim, settings) == []
    assert sim.node.slots["a"].health.inference.tally.has_passed


def test_a_key_file_that_could_not_be_read_is_read_again(sim):
    start(sim, llm("llama-cpp", "--api-key-file", "keys"))  # A mount that is away looks the same.
    (sim.folder / "keys").write_text(KEY)
    sim.sleep(120)
    assert sim.shown("a")["warnings"] == []
    assert sim.node.slots["a"].health.inference.tally.has_passed


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        (llm("llama-cpp", "--api-key-file", "keys"), "{}"),
        (llm("vllm", "--config", "keys"), "api-key: {}"),
    ],
)
def test_the_next_daemon_sends_the_key_that_the_server_read_and_not_a_newer_one(
    sim, settings, text
):
    (keys := sim.folder / "keys").write_text(text.format(KEY))
    start(sim, settings)
    keys.write_text(text.format("rotated-5678"))
    sim.respawn()
    sim.sleep(120)
    assert sim.wait(sim.node.slots["a"].health.client.headers()) == {
        "Authorization": f"Bearer {KEY}"
    }
    assert len(sim.groups("a")) == 1 and KEY not in str(sim.shown("a"))


def test_a_key_that_the_daemon_inherits_is_used_too(sim, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert start(sim, llm("vllm")) == []


def test_without_the_key_status_says_what_to_do_and_a_reload_mends_it(sim):
    [warning] = start(sim, llm("vllm"))
    assert "answered 401" in warning and "health.headers" in warning
    sim.reload({"a": llm("vllm", health={"headers": {"Authorization": f"Bearer {KEY}"}})})
    sim.sleep(5)
    assert (sim.shown("a")["warnings"], len(sim.groups("a"))) == ([], 1)
    assert sim.node.secrets.redact(f"it is {KEY}") == "it is <redacted>"


def test_a_header_that_cannot_be_sent_is_left_out():
    given = {"A": "{env.UNSET}", "B": "x{env.LINES}", "C": "{env.OK}{other}"}
    assert headers_for(given, {"LINES": "a\nb", "OK": "1"}, "k\n") == {
        "C": "1{other}",
        "Authorization": "Bearer k",
    }
