"""A version includes the files that its server loads."""

import json
import os
import shutil

import pytest

from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import by_hand
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import Refused
from trtllmd.plan import in_flux

LARGE = 2**21
HEADER = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 100]}}).encode()
WHOLE = len(HEADER).to_bytes(8, "little") + HEADER + bytes(100)


@pytest.fixture
def files(sim, monkeypatch):
    """A running vLLM, and a llama.cpp with a split model. Gives the folder of their files."""
    monkeypatch.setattr(in_flux.time, "sleep", lambda _: None)
    monkeypatch.setattr(in_flux, "_QUIET_SECONDS", 0)
    folder = sim.folder / "files"
    (folder / "model").mkdir(parents=True)
    for name in ("model/model.safetensors", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"):
        (folder / name).write_bytes(b"GGUF".ljust(LARGE, b"1"))
    texts = {"model/config.json": "{}", "options.yaml": "seed: 1", "keys": "sk-alice-111111"}
    for name, text in (texts | {"model/server.log": "", "server.log": ""}).items():
        (folder / name).write_text(text)
    sim.backend.new_group = LlmGroup
    log = f"--log-file={folder}/server.log"
    vllm = llm("vllm", "--config", "files/options.yaml", model=folder / "model")
    llama = llm(
        "llama-cpp", "--api-key-file=files/keys", log, model=folder / "m-00001-of-00002.gguf"
    )
    sim.run({"vllm": vllm, "llama": llama})
    sim.sleep(5)
    return folder


def drifted(sim):
    sim.wait(sim.node.status.refresh())
    return [name for name in sim.states() if sim.shown(name)["drift"]]


def restarted(sim):
    report = sim.reload()
    assert report.error is None
    return {one.slot: one.keys for one in report.proposal.changes if one.kind != "untouched"}


def rewrite(path):
    """The size stays the same."""
    before = path.stat().st_mtime_ns
    path.write_bytes(path.read_bytes()[:-1] + b"2")
    os.utime(path, ns=(before + 10**9, before + 10**9))


@pytest.mark.parametrize(
    ("file", "slot", "key"),
    [
        ("model/model.safetensors", "vllm", "model"),
        ("options.yaml", "vllm", "args"),
        ("m-00002-of-00002.gguf", "llama", "model"),
        ("keys", "llama", "args"),
    ],
)
def test_a_replaced_file_is_drift_until_a_reload_applies_it(sim, files, file, slot, key):
    rewrite(files / file)
    sim.respawn()
    assert (drifted(sim), restarted(sim)) == ([slot], {slot: (key,)})
    assert (drifted(sim), restarted(sim), len(sim.groups(slot))) == ([], {}, 2)


def test_a_file_that_is_named_after_its_replica_counts_too(sim, files):
    for name in ("r-1", "r-2"):
        (files / f"{name}.keys").write_text("sk-alice-111111")
    model = files / "m-00001-of-00002.gguf"
    sim.reload({"r": llm("llama-cpp", "--api-key-file=files/{name}.keys", model=model, replicas=2)})
    rewrite(files / "r-2.keys")
    assert (drifted(sim), restarted(sim)) == (["r-2"], {"r-2": ("args",)})
    assert [(one.number, one.files.keys()) for one in sim.node.versions.of("r")] == [
        (1, {str(model)})
    ]


@pytest.mark.parametrize(
    ("args", "env"),
    [
        (["--api_key_file", "files/keys"], {}),
        ([], {"LLAMA_ARG_API_KEY_FILE": "files/keys"}),
        (["-mm", "files/keys"], {}),
    ],
)
def test_a_file_counts_however_it_is_named(sim, files, args, env):
    sim.reload({"a": llm("llama-cpp", *args, env=env, model=files / "m-00001-of-00002.gguf")})
    rewrite(files / "keys")
    assert list(restarted(sim)) == ["a"]


def test_a_log_or_the_same_text_again_changes_nothing(sim, files):
    for name in (
        "model/server.log",
        "server.log",
        "model/.model.safetensors.part",
        "model/README.md",
        "model/eval_results.json",
        "model/results_2026-01-01T10-00-00.json",
        "model/trainer_state.json",
    ):
        (files / name).write_text("more")
    for name in ("model/config.json", "options.yaml", "keys"):
        (files / name).write_text((files / name).read_text())
    assert (drifted(sim), restarted(sim)) == ([], {})


@pytest.mark.parametrize("file", ["model/model.safetensors", "m-00002-of-00002.gguf"])
def test_a_file_that_is_being_copied_restarts_nothing_yet(sim, files, monkeypatch, file):
    def copy_more(_):
        with open(files / file, "ab") as weights:
            weights.write(b"more")

    copy_more(0)
    with monkeypatch.context() as copying:
        copying.setattr(in_flux.time, "sleep", copy_more)
        assert restarted(sim) == {}
    assert len(restarted(sim)) == 1


def test_a_copy_that_has_stalled_restarts_nothing_until_it_is_whole(sim, files, monkeypatch):
    (files / "model/model.safetensors").write_bytes(WHOLE[:-1])
    assert restarted(sim) == {}
    (files / "model/model.safetensors").write_bytes(WHOLE)
    with monkeypatch.context() as just_now:
        just_now.setattr(in_flux, "_QUIET_SECONDS", 3600)
        assert restarted(sim) == {}
    assert restarted(sim) == {"vllm": ("model",)}


def drain(sim):
    for result in sim.cordon(*sim.gpus("vllm"), drain=True):
        if not result.ok:
            raise Refused(result.reason)


@pytest.mark.parametrize(
    "command",
    [
        lambda sim: sim.reload(sim.slots | {"vllm": sim.slots["vllm"] | {"env": {"V": "2"}}}),
        lambda sim: sim.wait(sim.node.reloader.reload(0, only="vllm", force=True)),
        lambda sim: sim.act("restart", "vllm"),
        drain,
    ],
    ids=["edit", "forced rollout", "restart", "drain"],
)
def test_no_command_stops_a_server_for_weights_that_are_cut_short(sim, files, command):
    (files / "model/model.safetensors").write_bytes(WHOLE[:-1])
    with pytest.raises((ConfigError, Refused), match=r"model\.safetensors is cut short"):
        command(sim)
    sim.sleep(60)
    assert (sim.state("vllm"), len(sim.groups("vllm"))) == ("ready", 1)
    (files / "model/model.safetensors").write_bytes(WHOLE)
    command(sim)
    assert (sim.state("vllm"), len(sim.groups("vllm"))) == ("ready", 2)


@pytest.mark.parametrize(
    ("name", "file"), [("vllm", "model/model.safetensors"), ("llama", "m-00002-of-00002.gguf")]
)
def test_a_server_is_kept_while_a_file_of_its_weights_is_missing(sim, files, name, file):
    (files / file).unlink()
    assert restarted(sim) == {}
    with pytest.raises(Refused, match="lacks weights that its server has loaded"):
        sim.act("restart", name)
    with pytest.raises(ConfigError, match="lacks weights"):
        sim.reload(sim.slots | {name: sim.slots[name] | {"env": {"V": "2"}}})
    assert (sim.state(name), len(sim.groups(name))) == ("ready", 1)


def test_a_sleeper_keeps_its_weights_while_those_on_disk_are_cut_short(sim, files, driver):
    sleepy = {"front": 9000, "on_demand": {"sleep": "checkpoint"}}
    sim.reload({"nap": llm("llama-cpp", model=files / "m-00001-of-00002.gguf", **sleepy)})
    by_hand(sim, "nap", True)
    by_hand(sim, "nap", False)
    (files / "m-00002-of-00002.gguf").write_bytes(b"")
    assert restarted(sim) == {}
    with pytest.raises(ConfigError, match="is cut short"):
        sim.wait(sim.node.reloader.reload(0, only="nap", force=True))
    assert by_hand(sim, "nap", True).ok and len(sim.groups("nap")) == 1


def test_a_file_that_only_looks_cut_short_keeps_no_server_that_loaded_it_from_a_restart(sim, files):
    sim.act("stop", "vllm")
    (files / "model/model.safetensors").write_bytes(WHOLE[:-1])
    sim.act("start", "vllm")
    assert [one.ok for one in sim.act("restart", "vllm")] == [True]


@pytest.mark.parametrize("gone", ["the target", "the mount"])
@pytest.mark.parametrize("then", ["crash", "reboot"])
def test_a_model_link_that_leads_nowhere_costs_neither_the_model_nor_a_rollback(
    sim, files, gone, then
):
    def point(target):
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    def served():
        return os.path.basename(sim.shown("vllm")["model_path"])

    (mount := sim.folder / "mount").mkdir()
    link = mount / "current"
    for name in ("good", "bad"):
        shutil.copytree(files / "model", mount / name)
        point(name)
        assert sim.reload({"vllm": llm("vllm", model=link)}).error is None
    sim.rollback("vllm")
    lost = mount if gone == "the mount" else mount / "bad"
    lost.rename(sim.folder / "aside")
    assert "warning" in sim.reload().proposal.notes[0]
    if gone == "the mount":
        (sim.folder / "aside").rename(lost)
    sim.reboot() if then == "reboot" else sim.group("vllm").exit(-9)
    sim.sleep(120)
    assert (sim.state("vllm"), served()) == ("ready", "good")
    if gone == "the target":
        (sim.folder / "aside").rename(lost)
    assert "held out" in sim.reload().proposal.notes[0] and served() == "good"


def test_a_reload_says_so_when_rewritten_weights_end_a_rollback(sim, files):
    shutil.copytree(files / "model", files / "next")
    sim.reload({"vllm": llm("vllm", model=files / "model")})
    sim.reload({"vllm": llm("vllm", model=files / "next")})
    sim.rollback("vllm")
    assert not any("rollback ends" in note for note in sim.reload().proposal.notes)
    rewrite(files / "next/model.safetensors")
    assert "vllm: its rollback ends" in sim.dry_run(sim.slots).proposal.notes[-1]


def test_a_rollback_to_files_that_are_gone_is_refused(sim, files):
    rewrite(files / "model/model.safetensors")
    restarted(sim)
    with pytest.raises(Refused, match="model has changed since version 1 ran"):
        sim.rollback("vllm")


def test_a_rotated_key_file_is_no_new_version(sim, files):
    rewrite(files / "keys")
    restarted(sim)
    assert len(sim.node.versions.of("llama")) == 1


def test_mended_files_let_in_a_version_that_was_held_out(sim, files):
    bad = sim.slots | {"vllm": sim.slots["vllm"] | {"env": {"V": "2"}}}
    sim.begin_reload(bad)
    sim.until_state("vllm", "stopping")
    sim.wait(sim.begin_abort("vllm"))
    assert restarted(sim) == {}
    rewrite(files / "options.yaml")
    assert "env.V" in restarted(sim)["vllm"]


def test_an_edit_of_the_config_or_an_env_file_is_drift_until_it_is_applied(sim):
    (env_file := sim.folder / "a.env").write_text("V=1")
    sim.run({"a": slot(env_file=env_file), "b": slot()})
    assert drifted(sim) == []
    env_file.write_text("V=22")
    assert drifted(sim) == ["a"]
    sim.write(sim.slots | {"b": slot("--v=2")})
    assert drifted(sim) == ["a", "b"] and "other values for command" in sim.shown("b")["drift"]
    assert [*restarted(sim)] == ["a", "b"] and drifted(sim) == []


def test_the_daemons_own_folders_inside_the_models_are_no_part_of_it(sim):
    sim.backend.new_group = LlmGroup
    (sim.folder / "config.json").write_text("{}")
    (sim.folder / "model.safetensors").write_text("weights")
    sim.run({"a": llm("vllm", model=".")})
    sim.act("restart", "a")
    assert (drifted(sim), restarted(sim)) == ([], {})
