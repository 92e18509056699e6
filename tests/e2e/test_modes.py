"""Each way of running TensorRT-LLM, with stand-in models under the real Triton and mpirun."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import psutil
import pytest
import tomli

from tests.support import modes
from tests.support.daemon import SCRIPTS
from tests.support.triton import check, check_http
from tests.support.waiting import alive, until

NO_DRAIN = {"stop_timeout": "100ms"}  # Triton's own shutdown takes seconds
SELDOM = {"inference": {"interval": "1h"}}
one_mpi = pytest.mark.parametrize("mpi", [5], indirect=True)


def rank_of(pid):
    return int(psutil.Process(pid).environ()["OMPI_COMM_WORLD_RANK"])


def restart_by(node, number, pid):
    """Signal one process of slot `a`. Returns the slot once a whole new group answers."""
    before, processes = node.slot("a"), node.processes("a")
    os.kill(pid, number)
    after = node.wait_state("a", "ready", other_than_pid=before["pid"])
    check(after)
    assert after["restarts"] == before["restarts"] + 1
    assert [process for process in processes if alive(process.pid)] == []
    return after


def stop_in_order(node):
    assert node.stop() == 0
    assert "Found 0 live models" in node.log("a")
    assert "did not stop within" not in node.output()
    assert (node.processes(), node.shm_files()) == ([], [])


def test_an_orchestrator_spawns_its_workers_and_is_restarted_whole(node, triton):
    settings = modes.orchestrator(triton, mode="orchestrator", health=SELDOM)
    slot = node.run({"a": settings})["a"]
    daemon = node.daemon_pid

    check(slot)
    workers = modes.spawned_workers(node, "a")
    assert sorted(rank_of(worker.pid) for worker in workers) == [0, 1]
    assert [psutil.Process(pid).name() for pid in slot["rank_pids"]] == ["tritonserver"]
    assert {worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers} == {"0,1"}

    restart_by(node, signal.SIGKILL, workers[1].pid)
    restart_by(node, signal.SIGABRT, modes.spawned_workers(node, "a")[0].pid)  # kills its parent
    assert node.daemon_pid == daemon
    stop_in_order(node)


def test_participant_ids_make_an_orchestrator_with_ranks_started_for_it(node, triton):
    slot = node.run({"a": modes.orchestrator(triton, participant_ids="1,2")})["a"]

    check(slot)
    assert [rank_of(pid) for pid in slot["rank_pids"]] == [0, 1, 2]
    assert (len(slot["gpus"]), modes.spawned_workers(node, "a")) == (2, [])
    assert restart_by(node, signal.SIGKILL, slot["rank_pids"][2])["last_failure"]["rank"] == 2
    stop_in_order(node)


@pytest.mark.parametrize("under_mpirun", [True, False], ids=["mpirun", "alone"])
def test_the_llm_api_model_is_sized_completed_and_probed_unasked(node, triton, under_mpirun):
    settings = modes.llmapi(triton, mpi=None if under_mpirun else False)
    takes_text = metadata.version("numpy").startswith("1.")  # else text crashes Triton's stub
    settings["health"] = {"inference": {"enabled": takes_text}}
    slot = node.run({"a": settings})["a"]

    def inferences():
        page = node.ask(slot, "/v2/models/sharded/stats").json
        return page["model_stats"][0]["inference_count"]

    if takes_text:
        until(inferences, "the default probe's token")
    check_http(slot, batch=4)
    assert len(slot["gpus"]) == len(modes.spawned_workers(node, "a")) == 2
    assert len(slot["rank_pids"]) == under_mpirun
    stop_in_order(node)


@one_mpi
def test_triton_runs_without_mpirun(node, triton):
    node.settings["mpirun"] = "/nowhere/mpirun"
    slot = node.run({"a": triton.slot(gpus=1, mpi=False, **NO_DRAIN)})["a"]

    check(slot)
    assert (psutil.Process(slot["pid"]).name(), slot["rank_pids"]) == ("tritonserver", [])
    restart_by(node, signal.SIGKILL, slot["pid"])


@one_mpi
def test_a_repository_may_be_at_a_path_that_a_shell_would_misread(node, triton):
    settings = triton.slot(gpus=1, **NO_DRAIN)
    versions = [node.folder / f"it's my $(models) v{number}" for number in (1, 2)]
    for version in versions:
        shutil.copytree(settings["model_repository"], version)
    current = settings["model_repository"] = node.folder / "current"
    current.symlink_to(versions[0])
    check(first := node.run({"a": settings})["a"])

    current.unlink()
    current.symlink_to(versions[1])
    assert node.reload().returncode == 0

    check(node.wait_state("a", "ready", other_than_pid=first["pid"]))
    assert node.stop() == 0
    assert all((version / "sharded/config.pbtxt").exists() for version in versions)


@one_mpi
def test_rank0_args_reach_only_rank_0(node, triton):
    settings = triton.slot(args=["--id=all"], rank0_args=["--id={name}-{rank}"], **NO_DRAIN)
    slot = node.run({"a": settings})["a"]

    assert node.ask(slot, "/v2").json["name"] == "a-0"
    worker = psutil.Process(slot["rank_pids"][1])
    assert [word for word in worker.cmdline() if word.startswith("--id")] == ["--id=all"]


def test_wrapped_groups_with_equal_pids_stay_apart_drain_and_leave_nothing(node, triton):
    wrapper = modes.bubblewrap("--unshare-pid", "--proc", "/proc")
    slots = node.run({name: triton.slot(wrapper=wrapper) for name in "ab"})

    for slot in slots.values():
        check(slot)
        assert [psutil.Process(pid).name() for pid in slot["rank_pids"]] == ["tritonserver"] * 2
        assert [rank_of(pid) for pid in slot["rank_pids"]] == [0, 1]
    slot = restart_by(node, signal.SIGKILL, slots["a"]["rank_pids"][1])
    assert slot["last_failure"]["rank"] == 1

    gate = node.gate()
    with ThreadPoolExecutor() as pool:
        request = pool.submit(check_http, slot, gate=gate)
        gate.wait_for_arrival()
        node.keeper.terminate()
        until(lambda: "Signal (" in node.log("a").rpartition("Started HTTP")[2], "the drain")
        gate.open()
        request.result()
    node.keeper.wait()
    stop_in_order(node)


@one_mpi
def test_an_engine_that_changes_size_gets_its_new_ranks_at_the_next_launch(node, triton):
    settings = triton.slot(gpus=None, **NO_DRAIN)
    engine = modes.add_engine(settings, tp=2)
    slot = node.run({"a": settings})["a"]
    assert len(slot["rank_pids"]) == len(slot["gpus"]) == 2

    modes.samples.engine(engine, tp=3)
    grown = restart_by(node, signal.SIGKILL, slot["pid"])

    assert len(grown["rank_pids"]) == len(grown["gpus"]) == 3
    assert grown["ports"] == slot["ports"]


@one_mpi
def test_an_imported_script_runs_on_its_gpus_and_ports(node, triton):
    made = triton.slot()
    http, grpc, metrics = (node.ports.take() for _ in range(3))
    exports = "".join(f"export {name}='{value}'\n" for name, value in made["env"].items())
    script = f"""{exports}
CUDA_VISIBLE_DEVICES=6,7 nohup python3 scripts/launch_triton_server.py --world_size 2 \\
    --model_repo={made["model_repository"]} --tritonserver {made["executable"]} \\
    --http_port {http} --grpc_port {grpc} --metrics_port {metrics} > triton.log 2>&1 &
"""
    argv = [SCRIPTS / "trtllmd", "import", "-"]
    text = subprocess.run(argv, input=script, capture_output=True, text=True, check=True).stdout
    assert tomli.loads(text)["slots"]["slot-1"]["address"] == "0.0.0.0"
    (node.folder / "imported.toml").write_text(text.replace('"0.0.0.0"', '"127.0.0.1"'))

    defaults = {"args": made["args"], **NO_DRAIN}  # this Triton's backends are not in /opt
    slot = node.run({}, node={"include": ["imported.toml"]}, defaults=defaults)["slot-1"]

    check(slot)
    assert slot["ports"] == {"http": http, "grpc": grpc, "metrics": metrics}
    assert ([gpu["index"] for gpu in slot["gpus"]], len(slot["rank_pids"])) == ([6, 7], 2)
