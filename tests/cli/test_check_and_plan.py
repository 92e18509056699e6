import json
import os
import shlex
from argparse import Namespace
from pathlib import Path

import pytest

from tests.allocation.nodes import load, without
from tests.models.samples import engine_model
from tests.plan.bench import Bench
from trtllmd.cli.commands import check, plan
from trtllmd.config.load import load_config
from trtllmd.state.files import save
from trtllmd.state.paths import Paths
from trtllmd.state.records import NodeState

EXAMPLES = sorted((Path(__file__).parents[2] / "etc/examples").glob("*.toml"))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setenv("PATH", bench.environ["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return bench


@pytest.fixture
def call(bench, capsys):
    def call(command, config=bench.path, **flags):
        args = {"config": str(config), "json": False, "no_files": False, **flags}
        return command.run(Namespace(**args)), *capsys.readouterr()

    return call


def test_a_good_config_passes_and_nothing_is_written(bench, call):
    engine_model(bench.repository, tp=2)
    bench.write(a=bench.slot(replicas=2, health={"inference": {"path": "/ask"}}))
    files = set(bench.folder.rglob("*"))
    assert call(check) == (0, f"{bench.path}: ok, 2 slots on 4 virtual GPUs.\n", "")
    assert call(plan)[0] == 0
    assert set(bench.folder.rglob("*")) == files


@pytest.mark.parametrize(
    ("settings", "noted"),
    [
        ({"command": "server"}, True),
        ({}, True),
        ({"command": "server", "health": {"inference": False}}, False),
        ({"command": "server", "health": {"inference": {"path": "/ask"}}}, False),
        ({"model": "org/name"}, False),
    ],
)
def test_check_says_when_a_slot_has_no_inference_probe(bench, call, settings, noted):
    engine_model(bench.repository)
    bench.write(a=bench.slot(**settings))
    code, _, said = call(check)
    assert (code, "no inference probe" in said, "health.inference.path" in said) == (
        0,
        noted,
        noted,
    )


@pytest.mark.parametrize("command", [check, plan])
def test_a_refusal_is_printed_once_with_its_place(bench, call, command):
    bench.write(a=bench.slot(replicas=2))
    code, out, err = call(command)
    assert (code, out) == (2, "")
    [line] = err.splitlines()
    assert line.startswith(f"{bench.path}:6: slots.a.model_repository: ")


@pytest.mark.parametrize("command", [check, plan])
def test_even_a_syntax_error_comes_as_json(bench, call, command):
    bench.path.write_text("\n[slots\n")
    code, out, _ = call(command, json=True)
    report = json.loads(out)
    assert (code, report["ok"], report["slots"]) == (2, False, [])
    assert [(p["severity"], p["line"]) for p in report["problems"]] == [("error", 2)]


def test_a_warning_is_shown_and_refuses_nothing(bench, call):
    bench.program("docker")
    bench.write(a=bench.slot(command="docker run image"))
    code, _, err = call(check)
    assert code == 0
    assert "warning: killing a docker client does not stop its container" in err


def test_no_files_needs_nothing_of_the_node(bench, call):
    bench.node = {"mpirun": "/none/mpirun", "reserved_gpus": [7], "inventory": "/none/gpus.json"}
    bench.write(
        a=bench.slot(gpus=[0, 1], env_file="/none/env", executable="/none/triton", cpus="64-95"),
        b=bench.slot(model="/none/model", gpus=4, workdir="/none"),
        c=bench.slot(gpus=["GPU-11111111-2222-3333-4444-555555555555"]),
    )
    code, out, err = call(check, no_files=True)
    assert (code, err) == (0, "")
    assert "ok, 3 slots" in out
    assert call(check)[0] == 2


def test_no_files_still_finds_contradictions(bench, call):
    bench.node = {}
    bench.write(a=bench.slot(gpus=[0, 1]), b=bench.slot(gpus=[1], args=["--http-port=1"]))
    code, out, _ = call(check, no_files=True, json=True)
    keys = {problem["key"] for problem in json.loads(out)["problems"]}
    assert (code, keys) == (2, {"slots.b.gpus", "slots.b.args"})


def test_nvml_is_left_alone_when_no_slot_needs_a_gpu(bench, call):
    del bench.node["virtual_gpus"]
    bench.write(a=bench.slot(command="server", gpus=0))
    code, out, _ = call(check, json=True)
    assert (code, json.loads(out)["gpu_source"]) == (0, "none")


def test_the_plan_as_json(bench, call):
    engine_model(bench.repository, tp=2)
    bench.write(a=bench.slot(), b=bench.slot(model="org/name"))
    a, b = json.loads(call(plan, json=True)[1])["slots"]
    assert (a["name"], a["runtime"], a["mode"], a["ranks"]) == ("a", "triton", "leader", 2)
    assert a["gpus"] == [{"index": index, "uuid": f"GPU-virtual-{index}"} for index in (0, 1)]
    assert a["cpus"] == sorted(os.sched_getaffinity(0))
    assert a["mpi_namespace"] == a["env"]["PMIX_SERVER_NSPACE"] + "@1"
    assert any(word.endswith(a["shm_prefix"] + "r1_") for word in a["argv"])
    assert a["probes"]["ready_path"] == "/v2/health/ready"
    assert b["ports"] == {"http": 8003, "grpc": None, "metrics": None}
    assert b["mpi_namespace"] is None


def test_the_plan_as_text_quotes_the_exact_argv(bench, call):
    bench.write(a=bench.slot(command=["server", "it's $HOME", "{rank}"], ranks=2))
    [slot] = json.loads(call(plan, json=True)[1])["slots"]
    text = call(plan)[1]
    assert f"0,1 (virtual): {slot['why']}" in text
    assert shlex.split(text.partition("  argv")[2].replace("\\\n", "")) == slot["argv"]


def test_the_plan_keeps_what_the_daemon_remembers(bench, call):
    earlier = bench.layout({name: bench.slot(command="server") for name in "ab"})
    bench.write(b=bench.slot(command="server"))
    path = Paths(load_config(str(bench.path)).node).node_state
    path.parent.mkdir()
    save(path, NodeState(assignments={"b": earlier.blueprints["b"].assignment}))
    [slot] = json.loads(call(plan, json=True)[1])["slots"]
    assert (slot["gpus"][0]["index"], slot["ports"]["http"]) == (1, 8003)


@pytest.mark.parametrize(("gpus", "shown"), [([7], "?"), ([7, 6], "6,?")])
def test_the_plan_shows_a_slot_whose_card_is_missing(bench, call, gpus, shown):
    eight, file = load("pcie-pairs"), bench.folder / "gpus.json"
    file.write_text(eight.model_dump_json())
    bench.node = {"inventory": file, "runtime_dir": "run", "state_dir": "state"}
    earlier = bench.layout({"a": bench.slot(command="server", gpus=gpus)})
    path = Paths(bench.config.node).node_state
    path.parent.mkdir()
    save(path, NodeState(assignments={"a": earlier.blueprints["a"].assignment}))
    file.write_text(without(eight, 7).model_dump_json())
    code, out, err = call(plan)
    assert (code, "is missing" in err) == (0, True)
    assert f"GPUs     {shown} (from the inventory file)" in out


def test_check_refuses_the_signatures_that_a_reload_would(bench, call):
    (file := bench.folder / "signatures.toml").write_text("[oops")
    bench.node["signatures"] = [file]
    bench.write(a=bench.slot(command="server"))
    code, _, said = call(check)
    assert (code, f"{file}:1: not valid TOML" in said) == (2, True)
    assert call(check, no_files=True)[0] == 0


@pytest.mark.parametrize("as_json", [False, True])
def test_the_plan_shows_no_secret_and_no_control_character(bench, call, as_json):
    (bench.folder / "env").write_text("PIN=qzx\n")
    command = ["server", "--api-key", "sesame-1", "\x1b[2J"]
    bench.write(a=bench.slot(command=command, env_file="env", env={"HF_TOKEN": "sesame-2"}))
    code, out, _ = call(plan, json=as_json)
    assert (code, out.count("<redacted>")) == (0, 3)
    assert not [text for text in ("qzx", "sesame", "\x1b") if text in out]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_valid(call, example):
    code, _, err = call(check, example, no_files=True)
    assert (code, err) == (0, "")
