import shutil

import pytest

from tests.models.samples import engine_model, ensemble, model
from trtllmd.common.errors import Severity
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.build import needs_gpus, replan, resurvey


def test_a_blueprint_survives_json_and_needs_no_disk(bench):
    engine_model(bench.repository, tp=2, gpu_device_ids="0,1")
    ensemble(bench.repository, "tensorrt_llm")
    slot = bench.blueprint()
    spec = slot.spec()
    shutil.rmtree(bench.folder)
    stored = Blueprint.model_validate_json(slot.model_dump_json())
    assert stored == slot
    assert stored.spec() == spec


def test_problems_of_every_layer_come_at_once_with_their_places(bench):
    slots = {
        "a": bench.slot(command="server", gpus=[0]),
        "b": bench.slot(command="server", gpus=[0]),
        "c": bench.slot(command="nothing"),
        "d": bench.slot(command="server", gpu=1),
    }
    problems = {problem.key: problem for problem in bench.layout(slots).problems}
    assert {key: problem.line for key, problem in problems.items()} == {
        "slots.b.gpus": 12,
        "slots.c.command": 15,
        "slots.d.gpu": 19,
    }
    assert "a (line 8)" in problems["slots.b.gpus"].message


@pytest.mark.parametrize(
    ("settings", "key", "cause"),
    [
        ({"command": "nothing"}, "command", "nothing is not on the slot's PATH"),
        ({"command": "server", "env": {"PATH": "/none"}}, "command", "not on the slot's PATH"),
        ({"command": "./trtllmd.toml"}, "command", "is not executable"),
        ({"command": "server", "workdir": "/none"}, "workdir", "does not exist"),
        ({}, "model_repository", "does not exist"),
    ],
)
def test_what_is_missing_may_yet_appear(bench, settings, key, cause):
    problem = bench.refusal(**settings)
    assert (problem.severity, problem.slot) == (Severity.ABSENT, "a")
    assert problem.key == f"slots.a.{key}"
    assert cause in problem.message


@pytest.mark.parametrize("hook", ["on_event", "post_stop"])
def test_a_hook_that_cannot_run_is_told_of_but_keeps_no_server_down(bench, hook):
    def problems(program):
        slot = {"runtime": "command", "command": "server", "hooks": {hook: f"{program} now"}}
        return [one for one in bench.layout({"a": slot}).problems if "hooks" in one.key]

    [problem] = problems("nothing")
    assert (problem.key, problem.severity) == (f"slots.a.hooks.{hook}", Severity.WARNING)
    assert "nothing is not on the slot's PATH" in problem.message
    assert problems("server") == problems("{cache_dir}/made-later") == []


def test_tritonserver_is_looked_for_where_nvidias_image_has_it(bench):
    model(bench.repository, "only")
    (bench.folder / "bin/tritonserver").unlink()
    slot = bench.layout({"a": bench.slot(mpi=False)}).blueprints["a"]
    assert slot.spec().argv[0] == "/opt/tritonserver/bin/tritonserver"


def test_mpirun_is_needed_only_by_slots_with_ranks(bench):
    (bench.folder / "bin/mpirun").unlink()
    assert bench.problems(command="server") == []
    assert bench.refusal(command="server", ranks=1).severity is Severity.ABSENT


def test_mpich_is_refused(bench):
    bench.program("mpirun", "echo 'HYDRA build details:'")
    problem = bench.refusal(command="server", ranks=2)
    assert problem.severity is Severity.ERROR
    assert "MPICH" in problem.message


def test_mpirun_is_asked_for_its_version_once(bench):
    calls = bench.folder / "calls"
    bench.program("mpirun", f"echo x >> {calls}; echo 'mpirun (Open MPI) 5.0.1'")
    for _ in range(2):
        assert bench.spec(command="server", ranks=2).mpi_namespace == "trtllmd-1nstance-a@1"
    assert calls.read_text() == "x\n"


def test_with_a_wrapper_nothing_is_run_and_nothing_missing_is_refused(bench):
    ran = bench.folder / "ran"
    for name in ("box", "mpirun"):
        bench.program(name, f"echo x > {ran}")
    problems = bench.problems(wrapper=["box"], executable="/inside/tritonserver")
    assert {(problem.key, problem.severity) for problem in problems} == {
        ("slots.a.model_repository", Severity.NOTE),
        ("slots.a.executable", Severity.NOTE),
    }
    assert not ran.exists()


def test_a_link_is_followed_when_planned_and_not_again_before_a_launch(bench):
    for version in ("v1", "v2"):
        model(bench.folder / version, "only")
    bench.repository.symlink_to("v1")
    assert bench.blueprint(wrapper=["server"]).model_path == str(bench.repository)
    slot = bench.blueprint()
    assert f"--model-repository={bench.folder}/v1" in slot.spec().argv
    bench.repository.unlink()
    bench.repository.symlink_to("v2")
    assert resurvey(slot, bench.config.node, bench.environ) == (slot.survey, [])
    assert bench.blueprint().model_path == f"{bench.folder}/v2"


def test_each_launch_is_checked_against_the_files_as_they_are(bench):
    folder = engine_model(bench.repository, tp=2)
    slot = bench.blueprint(gpus=2)
    (folder / "rank1.engine").unlink()
    [problem] = resurvey(slot, bench.config.node, bench.environ)[1]
    assert problem.severity is Severity.ABSENT
    engine_model(bench.repository, tp=4)
    [problem] = resurvey(slot, bench.config.node, bench.environ)[1]
    assert (problem.severity, problem.key) == (Severity.ERROR, "gpus")


@pytest.mark.parametrize("lost", ["models", "models-tensorrt_llm-engine"])
def test_a_mount_that_is_away_moves_nothing(bench, lost):
    engine_model(bench.repository, tp=4)
    slots = {"a": bench.slot(), "b": bench.slot(command="server")}
    before = bench.layout(slots)
    shutil.rmtree(bench.folder / lost)
    after = bench.layout(slots, before)
    assert [problem.severity for problem in after.problems] == [Severity.ABSENT]
    for name in slots:
        assert after.blueprints[name].assignment == before.blueprints[name].assignment


def test_a_model_that_arrives_late_gets_its_gpus_from_a_replan(bench):
    layout = bench.layout({"a": bench.slot()})
    slot, node = layout.blueprints["a"], bench.config.node
    engine_model(bench.repository, tp=4)
    survey, [problem] = resurvey(slot, node, bench.environ)
    assert "now needs 4 GPUs" in problem.message
    again = replan({"a": slot.model_copy(update={"survey": survey})}, node, bench.context(layout))
    slot = again.blueprints["a"]
    assert (again.problems, len(slot.assignment.gpus), slot.spec().ranks) == ([], 4, 4)
    assert resurvey(slot, node, bench.environ) == (survey, [])


@pytest.mark.parametrize(("settings", "needed"), [({}, True), ({"gpus": 0}, False)])
def test_nvml_is_needed_unless_every_slot_does_without_gpus(bench, settings, needed):
    bench.blueprint(command="server", **settings)
    assert needs_gpus(bench.config) is needed


@pytest.mark.parametrize(
    ("model", "is_service", "is_told"),
    [("/var/tmp/no/model", True, True), ("/var/tmp/no/model", False, False), ("/no", True, False)],
)
def test_a_service_says_that_it_cannot_see_a_model_in_tmp(bench, model, is_service, is_told):
    bench.environ |= {"INVOCATION_ID": "1"} if is_service else {}
    bench.program("vllm")
    message = bench.refusal(runtime="vllm", model=model).message
    assert "does not exist" in message and ("a /tmp of its own" in message) == is_told
