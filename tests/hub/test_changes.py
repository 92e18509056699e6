"""Hub models through the hub's real client and a stand-in hub, on in-memory servers."""

import os
import shutil
import time

import pytest

from tests.support.hub import CHECKPOINT, cached
from tests.support.memory_llm import LlmGroup, llm
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import Refused

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def hub(hub):
    """It starts before `sim`, whose clock waits for every thread that it has seen begin."""
    return hub


@pytest.fixture
def slot(sim, hub):
    sim.backend.new_group = LlmGroup

    def make(runtime="vllm", *flags, env=None, **settings):
        env = hub.env(sim.folder / "hf") | (env or {})
        return {"a": llm(runtime, *flags, env=env, **settings)}

    return make


@pytest.fixture
def first(sim, hub, slot):
    """Slot `a` serves the first commit of org/name, which this gives."""
    commit = hub.push("org/name", CHECKPOINT | {"pytorch_model.bin": "spare"})
    sim.run(slot())
    sim.sleep(5)
    return commit


def loaded(sim):
    """Returns the commit that the server was launched with, which `status` must show too."""
    commit = os.path.basename(sim.group("a").spec.argv[2])
    assert sim.shown("a")["model"]["revision"] == commit
    return commit


def crash(sim):
    count = len(sim.groups("a"))
    sim.group("a").exit(1)
    sim.until(lambda: len(sim.groups("a")) > count and sim.state("a") == "ready")


def second(hub):
    return hub.push("org/name", CHECKPOINT | {"model.safetensors": "second"})


def refusal(sim, slots):
    with pytest.raises(ConfigError) as refused:
        sim.reload(slots)
    assert len(sim.groups("a")) == 1 and sim.state("a") == "ready"
    return str(refused.value)


def test_only_a_reload_takes_a_newer_commit_and_a_rollback_undoes_it(sim, hub, first):
    assert sorted(hub.fetched) == sorted(CHECKPOINT)
    assert " --served-model-name org/name" in " ".join(sim.group("a").spec.argv)
    newer, hub.asked = second(hub), []
    crash(sim)
    sim.reboot()
    sim.until_ready()
    assert (loaded(sim), hub.asked) == (first, [])

    sim.sleep(5)
    proposal = sim.reload().proposal
    assert ([change.keys for change in proposal.changes], loaded(sim)) == ([("model",)], newer)
    assert proposal.notes[-1] == f"org/name has a new commit, {newer[:12]}."
    assert hub.fetched[len(CHECKPOINT) :] == ["model.safetensors"]

    report = sim.rollback("a")
    assert (report.error, report.proposal.notes) == (None, ())
    assert "held out" in sim.reload().proposal.notes[-1]
    sim.reboot()
    sim.until_ready()
    assert loaded(sim) == first
    assert "held out" in sim.reload().proposal.notes[-1]
    assert loaded(sim) == first
    hub.is_down = True
    assert f"Commit {newer[:12]}, which is in the cache, counts" in sim.reload().proposal.notes[0]
    assert loaded(sim) == first


def test_a_pull_is_only_drift_through_a_reboot_and_a_reload_then_needs_no_hub(sim, hub, first):
    newer = second(hub)
    [pulled] = sim.wait(sim.node.prefetch.pull([], 0))
    assert (pulled.revision, pulled.error, loaded(sim)) == (newer, None, first)
    sim.reboot()
    sim.until_ready()
    assert loaded(sim) == first
    sim.wait(sim.node.status.refresh())
    assert f"now has commit {newer[:12]}" in sim.shown("a")["drift"]
    hub.is_down = True
    assert "which is in the cache" in sim.reload().proposal.notes[0]
    assert loaded(sim) == newer


def test_what_cannot_be_had_refuses_the_change_and_says_what_to_do(sim, hub, slot, first):
    assert "has no model org/nmae. Correct the id" in refusal(sim, slot(model="org/nmae"))
    assert "has no revision v9" in refusal(sim, slot(revision="v9"))
    gated, hub.tokens["org/gated"] = hub.push("org/gated", CHECKPOINT), "hf_0123456789"
    assert "is gated. Accept its terms" in refusal(sim, slot(model="org/gated"))
    with_token = slot(model="org/gated", env={"HF_TOKEN": "hf_0123456789"})
    hub.claimed_size = 2**60
    assert "Free some space" in refusal(sim, with_token)
    hub.claimed_size, hub.is_down = None, True
    assert "keeps its server" in refusal(sim, with_token)
    hub.is_down = False
    assert (sim.reload(with_token).error, loaded(sim)) == (None, gated)


def test_a_token_in_the_servers_own_file_opens_a_gated_model_and_is_not_stored(
    sim, hub, slot, first
):
    gated, hub.tokens["org/gated"] = hub.push("org/gated", CHECKPOINT), "hf_0123456789"
    (sim.folder / "vllm.yaml").write_text("hf-token: hf_0123456789\n")
    report = sim.reload(slot(model="org/gated", args=["--config", "vllm.yaml"]))
    assert (report.error, loaded(sim)) == (None, gated)
    sim.wait(sim.node.flush())
    assert not any("hf_0123456789" in file.read_text() for file in sim.folder.rglob("*.json"))


def test_a_cleared_cache_is_filled_again_with_the_same_commit(sim, hub, first):
    second(hub)
    shutil.rmtree(sim.folder / "hf")
    crash(sim)
    assert loaded(sim) == first and os.path.exists(f"{sim.group('a').spec.argv[2]}/config.json")


def test_an_older_name_in_the_cache_does_not_win_when_the_hub_is_down(sim, hub, slot):
    older, newer = hub.push("org/name", CHECKPOINT), second(hub)
    for commit in (newer, older):
        cached(sim.folder / "hf", "org/name", commit, CHECKPOINT)
    sim.run(slot())
    hub.is_down = True
    sim.reload()
    assert (loaded(sim), len(sim.groups("a"))) == (newer, 1)


def test_with_no_hub_a_new_slot_tries_by_itself_and_is_not_restarted_for_a_commit(sim, hub, slot):
    commit, hub.is_down = hub.push("org/name", CHECKPOINT), True
    sim.run(slot())
    assert sim.group("a").spec.argv[2] == "org/name"
    hub.is_down = False
    assert sim.reload(slot(start_timeout="1h")).error is None and len(sim.groups("a")) == 1
    assert (sim.reload(slot("vllm", "--seed=1")).error, loaded(sim)) == (None, commit)


def test_a_slot_with_a_revision_waits_for_the_hub_and_never_loads_another(sim, hub, slot):
    tagged, hub.is_down = hub.push("org/name", CHECKPOINT, "v1"), True
    second(hub)
    sim.start(slot(revision="v1"))
    sim.until(lambda: "can't be had from the hub" in sim.shown("a")["reason"])
    assert not sim.groups("a")
    hub.is_down = False
    sim.until_ready()
    assert loaded(sim) == tagged


def test_llama_cpp_gets_one_file_its_projector_and_its_old_name(sim, hub, slot):
    names = ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf")
    hub.push("org/name", {name: f"GGUF{name}" for name in names})
    sim.run(slot("llama-cpp", model="org/name:q8_0"))
    argv = sim.group("a").spec.argv
    given = [argv[argv.index(flag) + 1] for flag in ("--model", "--mmproj", "--alias")]
    assert [*map(os.path.basename, given[:2]), given[2]] == [*names[1:], "org/name:q8_0"]
    assert hub.fetched == [*names[1:]]
    said = refusal(sim, slot("llama-cpp", model="org/name:Q5"))
    assert "no GGUF file for Q5. Choose one of m-Q4_K_M.gguf" in said


@pytest.mark.parametrize("revision", [{}, {"revision": "main"}], ids=["none", "main"])
def test_a_boot_goes_back_from_a_new_model_that_cannot_be_had(sim, hub, slot, first, revision):
    other, hub.is_down = hub.push("org/other", CHECKPOINT), True
    # Without a revision, the server tries the hub by itself and fails.
    flags = () if revision else ("--exit=1",)
    sim.write(slot("vllm", *flags, model="org/other", **revision))
    sim.reboot()
    sim.sleep(30)
    assert (sim.state("a"), loaded(sim)) == ("ready", first)
    assert "rolled back" in sim.shown("a")["drift"]
    hub.is_down = False
    assert sim.reload(slot(model="org/other", **revision)).error is None
    assert loaded(sim) == other


@pytest.mark.parametrize("then", ["reload", "boot"])
def test_no_push_to_the_hub_brings_back_a_model_that_was_rolled_back(sim, hub, slot, first, then):
    hub.push("org/other", CHECKPOINT)
    assert sim.reload(slot(model="org/other")).error is None
    assert sim.rollback("a").error is None
    hub.push("org/other", CHECKPOINT | {"README.md": "better"})
    if then == "boot":
        sim.reboot()
        sim.until_ready()
    assert sim.reload().error is None
    assert loaded(sim) == first and "held out" in sim.shown("a")["drift"]


def test_a_commit_that_changes_no_loaded_file_restarts_nothing(sim, hub, first):
    hub.push("org/name", CHECKPOINT | {"README.md": "better", "pytorch_model.bin": "other"})
    report = sim.reload()
    assert (report.proposal.notes, loaded(sim), len(sim.groups("a"))) == ((), first, 1)
    [pulled] = sim.wait(sim.node.prefetch.pull([], 0))
    assert (pulled.revision, pulled.error) == (first, None)
    with_template = hub.push("org/name", CHECKPOINT | {"chat_template.jinja": "new"})
    assert (sim.reload().error, loaded(sim)) == (None, with_template)


def test_the_rollback_of_a_commit_outlasts_a_boot_and_a_readme_but_not_new_weights(sim, hub, first):
    second(hub)
    assert sim.reload().error is None and sim.rollback("a").error is None
    sim.reboot()
    sim.until_ready()
    sim.wait(sim.node.status.refresh())
    assert "held out" in sim.shown("a")["drift"]
    hub.push("org/name", CHECKPOINT | {"model.safetensors": "second", "README.md": "better"})
    assert (sim.reload().error, loaded(sim)) == (None, first)
    third = hub.push("org/name", CHECKPOINT | {"model.safetensors": "third"})
    assert (sim.reload().error, loaded(sim), sim.shown("a")["drift"]) == (None, third, None)


def prune(sim, commit):
    shutil.rmtree(sim.folder / "hf/hub/models--org--name/snapshots" / commit)


def fetch_readme(sim, hub, old, files=CHECKPOINT):
    """Another program downloads a commit that changes no loaded file. Returns that commit."""
    commit = hub.push("org/name", files | {"LICENSE": "MIT"})
    folder = sim.folder / "hf/hub/models--org--name"
    shutil.copytree(folder / "snapshots" / old, folder / "snapshots" / commit, symlinks=True)
    (folder / "refs/main").write_text(commit)
    return commit


@pytest.mark.parametrize("is_down", [False, True])
@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_readme_that_another_program_fetched_restarts_nothing(
    sim, hub, first, is_pruned, is_down
):
    fetch_readme(sim, hub, first)
    if is_pruned:
        prune(sim, first)
    hub.is_down = is_down
    sim.wait(sim.node.status.refresh())
    assert sim.shown("a")["drift"] is None
    assert (sim.reload().error, loaded(sim), len(sim.groups("a"))) == (None, first, 1)


@pytest.mark.parametrize("then", ["crash", "boot", "restart"])
def test_a_commit_with_the_same_files_stands_in_for_a_pruned_one(sim, hub, first, then):
    same = fetch_readme(sim, hub, first)
    prune(sim, first)
    hub.is_down = True
    {"crash": lambda: crash(sim), "boot": sim.reboot, "restart": lambda: sim.act(then, "a")}[then]()
    sim.until_ready()
    sim.sleep(5)
    assert (loaded(sim), len(sim.node.versions.of("a"))) == (same, 1)


def test_a_restart_stops_no_server_whose_commit_was_pruned(sim, hub, first):
    prune(sim, first)
    with pytest.raises(Refused, match=f"no longer in .* org/name --revision {first}"):
        sim.act("restart", "a")
    assert (sim.state("a"), len(sim.groups("a"))) == ("ready", 1)
    assert sim.wait(sim.node.reloader.reload(0, only="a", force=True)).error is None
    assert (loaded(sim), len(sim.groups("a"))) == (first, 2)


def test_a_commit_that_is_pruned_just_after_its_download_is_soon_fetched_again(sim, hub, first):
    prune(sim, first)
    began = time.monotonic()
    crash(sim)
    assert time.monotonic() - began < 30


def test_a_rollback_to_a_pruned_commit_leaves_the_caches_name_with_the_newest(sim, hub, first):
    newer = second(hub)
    assert sim.reload().error is None
    prune(sim, first)
    assert (sim.rollback("a").error, loaded(sim)) == (None, first)
    assert (sim.folder / "hf/hub/models--org--name/refs/main").read_text() == newer


def test_a_reload_while_the_hub_is_down_ends_no_rollback(sim, hub, first):
    newer = second(hub)
    assert sim.reload().error is None and sim.rollback("a").error is None
    prune(sim, newer)
    for hub.is_down in (True, False):
        assert (sim.reload().error, loaded(sim)) == (None, first)
    assert "held out" in sim.shown("a")["drift"]
    assert (sim.wait(sim.node.reloader.reload(0, only="a")).error, loaded(sim)) == (None, newer)


@pytest.mark.parametrize("meanwhile", ["fetched", "pruned"])
def test_no_other_commit_brings_in_weights_that_were_rolled_back(sim, hub, first, meanwhile):
    bad = second(hub)
    assert sim.reload().error is None and sim.rollback("a").error is None
    files = CHECKPOINT | {"model.safetensors": "second"}
    if meanwhile == "fetched":
        fetch_readme(sim, hub, bad, files)
    else:
        hub.push("org/name", files | {"LICENSE": "MIT"})
        prune(sim, bad)
    assert (sim.reload().error, loaded(sim)) == (None, first)
    assert "held out" in sim.shown("a")["drift"]


def test_a_pruned_commit_that_the_hub_has_lost_too_is_named(sim, hub, first):
    second(hub)
    prune(sim, first)
    del hub.commits["org/name", first]
    sim.group("a").exit(1)
    sim.until(lambda: f"no longer has commit {first[:12]}" in (sim.shown("a")["reason"] or ""))
