"""A version that failed or was rolled back stays out, and a rollback is whole."""

import json

import pytest

from tests.llm.random_llama import write_model
from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import HANGS, behind, numbers, run, running, web
from tests.support.simulation import slot
from trtllmd.common.toml import config_text
from trtllmd.node.errors import Refused


def fail(sim):
    assert sim.reload(web("--v=2", "--exit=1")).error


def abort(sim):
    sim.begin_reload(web("--v=2", HANGS))
    sim.sleep(10)
    sim.wait(sim.begin_abort("web"))


def roll_back(sim):
    sim.reload(web("--v=2"))
    sim.rollback("web")


def another_edit(sim):
    report = sim.reload(sim.slots | {"other": slot()})
    assert report.error is None and "held out" in report.proposal.notes[0]


def reboot(sim):
    sim.reboot()
    sim.until_ready()


def tries(sim):
    return sum(group.flags["v"] == "2" for group in sim.groups("web"))


def abort_with_more_replicas(sim):
    sim.begin_reload(web("--v=2", HANGS, replicas=2))
    sim.sleep(10)
    assert sim.daemon()["changing"] == ["web"]
    sim.wait(sim.begin_abort("web"))


@pytest.mark.parametrize("going_back", [fail, abort, abort_with_more_replicas, roll_back])
@pytest.mark.parametrize("then", [another_edit, reboot, lambda sim: sim.respawn()])
def test_status_calls_an_edit_unapplied_unless_an_operator_undid_it(sim, going_back, then):
    run(sim, web("--v=1"), virtual_gpus=4)
    going_back(sim)
    then(sim)
    daemon = sim.daemon()
    assert "held out" in sim.shown("web")["drift"] and daemon["changing"] == []
    assert list(daemon["unapplied"]) == (["web"] if going_back is fail else [])


@pytest.mark.parametrize("going_back", [fail, abort, roll_back])
@pytest.mark.parametrize("then", [another_edit, reboot, lambda sim: sim.respawn()])
def test_nothing_but_its_own_edit_or_rollout_brings_it_back(sim, going_back, then):
    run(sim, web("--v=1"))
    going_back(sim)
    for _ in range(2):
        then(sim)
        assert sim.reload().error is None
        assert (running(sim, "web"), tries(sim)) == (["1"], 1)
        assert "held out until" in sim.shown("web")["drift"]
    sim.begin_reload(only="web")
    sim.sleep(40)
    assert tries(sim) == 2


def test_any_edit_of_the_slot_lets_it_in(sim):
    run(sim, web("--v=1"))
    assert sim.reload(web("--v=2", start_timeout="10s")).error
    assert sim.reload(web("--v=2", start_timeout="60s")).error is None
    assert (running(sim, "web"), sim.shown("web")["drift"], sim.node.plan.held_out) == (
        ["2"],
        None,
        (),
    )


def test_a_version_that_only_the_host_kept_out_is_tried_again(sim):
    run(sim, web("--v=1", front=None))
    reload = sim.begin_reload(web("--v=2", front=None))
    sim.until_state("web", "stopping")
    sim.backend.obstacles["web"] = "port 8000 is held"
    assert sim.wait(reload).error
    sim.backend.obstacles.clear()
    assert (sim.reload().error, running(sim, "web")) == (None, ["2"])


def test_slots_that_went_back_together_are_held_out_together(sim):
    run(sim, web("--v=1", gpus=[0, 1]))
    bad = web("--v=2", "--exit=1", gpus=[0]) | {"new": slot(gpus=[1])}
    assert sim.reload(bad).error
    assert sim.reload(bad | {"other": slot()}).error is None
    assert (list(sim.states()), tries(sim)) == (["web", "other"], 1)
    assert sim.reload(bad | web("--v=3", gpus=[0])).error is None
    assert sim.states() == {"web": "ready", "new": "ready"}


def with_env_file(sim, version, **variables):
    (sim.folder / "env").write_text("".join(f"{k}={v}\n" for k, v in variables.items()))
    return web(f"--v={version}", env_file="env")


def test_a_rollback_never_keeps_the_variables_of_the_version_that_it_undoes(sim):
    run(sim, with_env_file(sim, 1, BATCH=1))
    sim.reload(with_env_file(sim, 2, BATCH=2))
    with pytest.raises(Refused, match="other values in its env_file"):
        sim.rollback("web")
    with_env_file(sim, 2, BATCH=1)
    assert sim.rollback("web").error is None
    assert (running(sim, "web"), sim.group("web").spec.env["BATCH"]) == (["1"], "1")


def test_rotating_a_key_uses_up_no_history(sim):
    run(sim, with_env_file(sim, 1, BATCH=1, HF_TOKEN="hf_first"))
    for key in range(6):
        assert sim.reload(with_env_file(sim, 2, BATCH=1, HF_TOKEN=f"hf_secret{key}")).error is None
    assert [number for number, _, _ in numbers(sim)] == [2, 1]
    assert sim.rollback("web").error is None
    assert (running(sim, "web"), sim.group("web").spec.env["HF_TOKEN"]) == (["1"], "hf_secret5")


def key_in_env_file(sim, version, key):
    return with_env_file(sim, version, API_KEY=key)


def key_in_env(sim, version, key):
    return web(f"--v={version}", env={"API_KEY": key})


@pytest.mark.parametrize("with_key", [key_in_env_file, key_in_env])
@pytest.mark.parametrize("then", [lambda sim: sim.reload(), reboot], ids=["reload", "boot"])
def test_a_new_key_goes_to_the_version_that_a_rollback_chose(sim, with_key, then):
    run(sim, with_key(sim, 1, "sk-old-111111"))
    sim.reload(with_key(sim, 2, "sk-old-111111"))
    sim.rollback("web")
    sim.write(with_key(sim, 2, "sk-new-222222"))
    then(sim)
    launches = len(sim.groups("web"))
    assert sim.reload().error is None and len(sim.groups("web")) == launches
    assert (running(sim, "web"), sim.group("web").spec.env["API_KEY"]) == (["1"], "sk-new-222222")
    assert "held out until" in sim.shown("web")["drift"]
    assert (sim.reload(only="web").error, running(sim, "web")) == (None, ["2"])


@pytest.mark.parametrize(
    ("edit", "names"),
    [
        ({"replicas": 3}, ["web-1", "web-2", "web-3"]),
        ({"replicas": 1}, ["web-1"]),
        ({}, ["web"]),
        ({"replicas": 2, "front": 9001}, ["web-1", "web-2"]),
    ],
)
@pytest.mark.parametrize("then", [lambda sim: sim.reload(), reboot], ids=["reload", "boot"])
@pytest.mark.parametrize("is_aborted", [False, True], ids=["rollback", "abort"])
def test_new_replicas_and_a_new_front_go_to_the_version_that_an_operator_chose(
    sim, edit, names, then, is_aborted
):
    def versions():
        everyone = ("web", "web-1", "web-2", "web-3")
        return {name: found for name in everyone if (found := running(sim, name))}

    run(sim, web("--v=1", replicas=2))
    if is_aborted:
        sim.begin_reload(web("--v=2", replicas=2))
        sim.sleep(10)
        sim.wait(sim.begin_abort("web"))
    else:
        sim.reload(web("--v=2", replicas=2))
        sim.rollback("web")
    sim.write(web("--v=2", **edit))
    then(sim)
    assert sim.reload().error is None
    sim.sleep(5)
    assert versions() == {name: ["1"] for name in names}
    assert [route.port for route in sim.proxy.routes.values()] == [edit.get("front", 9000)]
    assert all("held out until" in sim.shown(name)["drift"] for name in names)
    assert (sim.reload(only="web").error, versions()) == (None, {name: ["2"] for name in names})


@pytest.mark.parametrize("edit", [{"replicas": 3}, {"front": 9001}, {"standby": True}])
@pytest.mark.parametrize("then", [lambda sim: sim.reload(), reboot], ids=["reload", "boot"])
def test_no_part_of_an_aborted_change_comes_in_by_itself(sim, edit, then):
    run(sim, web("--v=1", replicas=2))
    sim.begin_reload(web("--v=2", **{"replicas": 2} | edit))
    sim.sleep(10)
    sim.wait(sim.begin_abort("web"))
    then(sim)
    assert sim.reload().error is None
    sim.sleep(5)
    assert {name: running(sim, name) for name in sim.states()} == {"web-1": ["1"], "web-2": ["1"]}
    assert [route.port for route in sim.proxy.routes.values()] == [9000]


@pytest.mark.parametrize("replicas", [1, 3, None])
@pytest.mark.parametrize("then", [lambda sim: sim.reload(), reboot], ids=["reload", "boot"])
def test_a_set_is_scaled_on_its_last_good_version_while_another_is_held_out(sim, replicas, then):
    run(sim, web("--v=1", replicas=2))
    assert sim.reload(web("--v=2", "--exit=1", replicas=2)).error
    sim.write(web("--v=2", "--exit=1", replicas=replicas))
    then(sim)
    assert sim.reload().error is None
    sim.sleep(5)
    assert [running(sim, name) for name in sim.states()] == [["1"]] * (replicas or 1)
    assert sum(group.flags["v"] == "2" for group in sim.backend.groups) == 1
    assert all("held out until" in sim.shown(name)["drift"] for name in sim.states())


def test_a_version_that_failed_with_more_replicas_is_tried_again_with_fewer(sim):
    run(sim, web("--v=1", replicas=2))
    for replicas in (3, 2):
        assert sim.reload(web("--v=2", "--exit=1", replicas=replicas)).error


def test_a_reload_says_why_a_set_on_its_last_good_version_is_not_scaled(sim):
    def slots(version, replicas, *flags):
        (sim.folder / "env").write_text(f"BATCH={version}\n")
        return web(f"--v={version}", *flags, env_file="env", replicas=replicas)

    run(sim, slots(1, 2))
    assert sim.reload(slots(2, 2, "--exit=1")).error
    report = sim.reload(slots(2, 3, "--exit=1"))
    assert "it keeps its replicas and front" in report.proposal.notes[0]
    assert {name: running(sim, name) for name in sim.states()} == {"web-1": ["1"], "web-2": ["1"]}


def test_a_version_that_failed_is_tried_again_with_a_new_key(sim):
    run(sim, key_in_env(sim, 1, "sk-old-111111"))
    for key in ("sk-old-111111", "sk-new-222222"):
        assert sim.reload(web("--v=2", "--exit=1", env={"API_KEY": key})).error
    assert tries(sim) == 2


def abort_a_new_key(sim):
    sim.begin_reload(key_in_env(sim, 2, "sk-new-222222"))
    sim.sleep(10)
    sim.wait(sim.begin_abort("web"))


def abort_a_forced_restart(sim):
    sim.begin(sim.node.reloader.reload(0, only="web", force=True))
    sim.sleep(10)
    sim.wait(sim.begin_abort("web"))


def abort_a_rollback(sim):
    sim.begin_rollback("web")
    sim.sleep(10)
    sim.wait(sim.begin_abort("web"))


@pytest.mark.parametrize(
    "mishap",
    [abort_a_new_key, abort_a_forced_restart, abort_a_rollback, lambda sim: sim.rollback("web", 2)],
)
def test_a_boot_never_goes_further_back_than_the_version_that_ran(sim, mishap):
    run(sim, key_in_env(sim, 1, "sk-old-111111"))
    sim.reload(key_in_env(sim, 2, "sk-old-111111"))
    mishap(sim)
    reboot(sim)
    assert running(sim, "web") == ["2"]


def test_a_boot_that_cannot_restore_the_last_good_version_whole_starts_the_files(sim):
    run(sim, with_env_file(sim, 1, BATCH=1))
    sim.begin_reload(with_env_file(sim, 2, BATCH=2))
    sim.sleep(10)
    sim.wait(sim.begin_abort("web"))
    reboot(sim)
    assert (running(sim, "web"), sim.group("web").spec.env["BATCH"]) == (["2"], "2")


def test_the_next_daemon_still_masks_the_secret_of_a_version_that_failed(sim):
    run(sim, with_env_file(sim, 1, API_KEY="sk-old-111111"))
    with_env_file(sim, 2, API_KEY="sk-new-222222")
    sim.reload(web("--v=2", "--exit=1", env_file="env"))
    sim.wait(sim.node.flush())
    sim.respawn()
    assert sim.node.secrets.redact("sk-new-222222") == "<redacted>"


@pytest.mark.parametrize(("flags", "withheld"), [((), 0), (("--api-key=sk-0123456789",), 1)])
def test_an_ended_launch_of_unknown_secrets_is_withheld_if_its_slot_has_any(sim, flags, withheld):
    run(sim, web(*flags))
    sim.act("restart", "web")
    sim.wait(sim.node.flush())
    for path in (sim.node.paths.node_state, sim.node.paths.node_copy):
        stored = json.loads(path.read_text())
        del stored["given_secrets"]  # An earlier release has stored no such digests.
        path.write_text(json.dumps(stored))
    sim.respawn()
    assert sim.node.given_secrets.last_withheld("web") == withheld


def reload(sim):
    assert sim.reload().error is None


@pytest.mark.parametrize("front", [9000, None])
@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("steps", [(reload, reboot, reload), (reboot, reload, reboot)])
def test_a_rename_does_not_undo_a_rollback(sim, front, replicas, steps):
    def versions():
        return [(name[:3], *running(sim, name)) for name in sim.states()]

    count, same = replicas or 1, {"front": front, "replicas": replicas}
    run(sim, web("--v=1", name="old", **same))
    sim.reload(web("--v=2", name="old", **same))
    sim.rollback("old")
    sim.write(web("--v=2", name="new", **same))
    for step in steps:
        step(sim)
        sim.sleep(5)
        assert [version for _, version in versions()] == ["1"] * count
    assert versions() == [("new", "1")] * count
    assert all("`trtllmctl rollout new`" in sim.shown(name)["drift"] for name in sim.states())
    assert (sim.reload(only="new").error, versions()) == (None, [("new", "2")] * count)


def test_a_slot_that_is_added_with_a_rolled_back_version_gets_it(sim):
    run(sim, web("--v=1"))
    sim.reload(web("--v=2"))
    sim.rollback("web")
    trial = web("--v=2", name="trial", front=None)
    assert sim.reload(web("--v=2") | trial).error is None
    assert (running(sim, "web"), running(sim, "trial")) == (["1"], ["2"])
    assert sim.reload(trial).error is None
    assert (list(sim.states()), len(sim.groups("trial"))) == (["trial"], 1)


def test_a_rename_leaves_a_rolled_back_slot_be_if_its_files_are_no_longer_there(sim):
    def slots(name, model):
        return {name: llm("vllm", model=str(sim.folder / model), front=9000)}

    sim.backend.new_group = LlmGroup
    for model in ("one", "two"):
        (sim.folder / model).mkdir()
        write_model(sim.folder / model)
    run(sim, slots("old", "one"))
    sim.reload(slots("old", "two"))
    sim.rollback("old")
    (sim.folder / "one/tokenizer_config.json").write_text("{}")
    report = sim.reload(slots("new", "two"))
    assert (sim.states(), len(sim.backend.groups)) == ({"old": "ready"}, 3)
    assert "`trtllmctl rollout new`" in report.proposal.notes[-1]


@pytest.mark.parametrize("edit", [{"front": None}, {"replicas": 1}], ids=str)
def test_a_boot_gives_back_what_a_failed_change_had_taken_for_another_slot(sim, edit):
    run(sim, web("--v=1", replicas=2), virtual_gpus=2 if "replicas" in edit else 3)
    taker = web("--exit=1", name="new", front=9000 if "front" in edit else None)
    assert sim.reload(web("--v=1", **{"replicas": 2} | edit) | taker).error
    for step in (reboot, reload):
        step(sim)
        sim.sleep(5)
        assert (list(sim.states()), behind(sim)) == (["web-1", "web-2"], ["1", "1"])


@pytest.mark.parametrize("flaws", [(), ("--exit=1",)], ids=["rolled back", "failed"])
def test_a_held_out_slot_whose_file_was_late_at_a_boot_returns_as_it_ran(sim, flaws):
    def include(slots):
        text = config_text({}, {}, slots)
        (folder / "web.toml").write_text(text[text.index("[slots") :])

    (folder := sim.folder / "conf.d").mkdir()
    include(web("--v=1"))
    run(sim, {"other": slot()}, include=["conf.d/*.toml"])
    include(web("--v=2", *flaws))
    if sim.reload().error is None:
        sim.rollback("web")
    folder.rename(sim.folder / "away")
    sim.reboot()
    (sim.folder / "away").rename(folder)
    assert sim.reload().error is None
    sim.until_ready()
    assert (running(sim, "web"), tries(sim)) == (["1"], 1)


@pytest.mark.parametrize(
    "edit",
    [
        web("--v=3", "--exit=1"),
        web("--v=3") | {"other": slot("--exit=1")},
        web("--v=3") | {"other": slot("--exit=1", gpus=[7])},
    ],
    ids=["its own", "an added slot's", "another slot's"],
)
@pytest.mark.parametrize("then", [lambda sim: sim.reload(), reboot], ids=["reload", "boot"])
def test_putting_the_file_back_after_a_failed_edit_does_not_undo_a_rollback(sim, edit, then):
    others = {"other": slot(gpus=[7])} if "gpus" in edit.get("other", {}) else {}
    run(sim, web("--v=1") | others)
    sim.reload(web("--v=2") | others)
    sim.rollback("web")
    assert not all(one.ok for one in sim.reload(edit).results)
    sim.respawn()
    sim.write(web("--v=2") | others)
    then(sim)
    assert tries(sim) == 1 and "held out" in sim.shown("web")["drift"]


def test_a_rolled_back_version_may_return_once_another_edit_has_worked(sim):
    run(sim, web("--v=1"))
    roll_back(sim)
    assert sim.reload(web("--v=3", "--exit=1")).error
    assert sim.reload(web("--v=1")).error is None
    assert (sim.reload(web("--v=2")).error, running(sim, "web")) == (None, ["2"])


@pytest.mark.parametrize("edit", [{"stop_timeout": "2m"}, {"start_timeout": "1h"}])
@pytest.mark.parametrize("then", [lambda sim: sim.reload(), reboot], ids=["reload", "boot"])
def test_an_edit_that_would_restart_nothing_does_not_undo_a_rollback(sim, edit, then):
    run(sim, web("--v=1"))
    roll_back(sim)
    sim.write(web("--v=2", **edit))
    then(sim)
    assert (running(sim, "web"), tries(sim)) == (["1"], 1)


@pytest.mark.parametrize("is_held_out", [False, True])
@pytest.mark.parametrize("change", ["env_file", "its files"])
def test_a_boot_prefers_the_last_good_version_with_todays_files_to_one_that_fails(
    sim, tmp_path, is_held_out, change
):
    sim.backend.new_group = LlmGroup
    (model := tmp_path / "model").mkdir()
    (env := sim.folder / "env").write_text("BATCH=1\n")
    settings = {"model": str(write_model(model)), "env_file": "env"}
    run(sim, {"web": llm("vllm", "--v=1", **settings)})
    sim.write({"web": llm("vllm", "--v=2", "--exit=1", **settings)})
    assert not is_held_out or sim.reload().error
    (env if change == "env_file" else model / "template.jinja").write_text("LEVEL=debug\n")
    for _ in range(2):
        sim.reboot()
        sim.sleep(200)
        assert (running(sim, "web"), sim.state("web")) == (["1"], "ready")
        assert "held out" in sim.shown("web")["drift"]


def test_status_says_that_a_boot_cannot_undo_a_failed_edit_of_an_env_file(sim):
    run(sim, with_env_file(sim, 1, BATCH=1))
    assert sim.reload(web("--v=2", "--exit=1", env_file="env")).error
    assert "env_file" not in sim.shown("web")["drift"]
    with_env_file(sim, 2, BATCH=2)
    assert sim.reload().error
    assert "Put its env_file back too" in sim.shown("web")["drift"]
    assert sim.reload().error is None
    assert "Put its env_file back too" in sim.shown("web")["drift"]
