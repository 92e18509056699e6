"""A reload loses no server that it could have kept."""

import asyncio
import contextlib
import shutil
import time

import pytest

from tests.llm.random_llama import write_model
from tests.models import samples
from tests.support.memory_llm import LlmGroup, llm
from tests.support.scenes import begin, on_demand, run, running, served, web
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.node.errors import Refused
from trtllmd.plan import in_flux


def untouched(sim, *names):
    sim.sleep(600)
    return all((len(sim.groups(name)), sim.group(name).signals) == (1, []) for name in names)


def version(sim, name):
    return sim.group(name).flags.get("v")


def test_what_the_launch_would_meet_refuses_a_reload_and_its_dry_run(sim):
    sim.run({"a": slot(), "b": slot(gpus=[4])})
    sim.backend.obstacles = dict.fromkeys(("a", "new"), "port 8500 is held by pid 7")
    for edit in ({"a": slot("--v=2"), "b": slot(gpus=[4])}, {"a": slot(), "new": slot(gpus=[4])}):
        sim.write(edit)
        for attempt in (lambda: sim.wait(sim.node.drafts.of_file()), sim.reload):
            with pytest.raises(ConfigError, match=r"held by pid 7, so [ab] would be stopped"):
                attempt()
    assert untouched(sim, "a", "b")


def test_a_new_slot_that_displaces_none_only_waits(sim):
    sim.run({"a": slot()})
    sim.backend.obstacles["new"] = "port 8500 is held by pid 7"
    report = sim.reload({"a": slot(), "new": slot()})
    assert "will wait" in report.proposal.notes[0] and sim.state("new") == "waiting"


@pytest.mark.parametrize(
    "health",
    [
        {"inference": {"path": "/infer", "timeout": "1ms"}},
        {"inference": {"path": "/infer"}},
        {"path": "/infer", "timeout": "1s"},
    ],
)
def test_a_new_probe_kills_nothing_until_it_has_passed(sim, health):
    sim.backend.new_group = LlmGroup
    sim.run({"a": slot()})
    sim.group("a").engine_frozen = True  # as far as the probe can tell
    sim.reload({"a": slot(health=health)})
    sim.respawn()
    assert untouched(sim, "a")
    assert (sim.state("a"), "bad probe" in sim.shown("a")["warnings"][0]) == ("ready", True)


def test_a_crash_does_not_prove_a_new_probe(sim):
    sim.run({"a": slot("--infer=500")})
    sim.reload({"a": slot("--infer=500", health={"inference": {"path": "/infer"}})})
    sim.group("a").exit(1)
    sim.sleep(600)
    assert (sim.state("a"), len(sim.groups("a"))) == ("ready", 2)


@pytest.mark.parametrize("turns", range(6))
def test_an_answer_that_comes_with_a_reload_does_not_prove_the_new_probe(sim, turns):
    sim.run({"a": slot(health={"inference": {"path": "/infer"}})})
    sim.write({"a": slot(health={"inference": {"path": "/bad"}})})
    new, asked = sim.wait(sim.node.drafts.of_file()).blueprints["a"], []

    async def reload():
        for _ in range(turns):  # of the event loop, while the answer is on its way
            await asyncio.sleep(0)
        sim.node.slots["a"].active.replace(new, "")

    async def answer(path, body, headers):
        if path == "/infer":
            asked.append(asyncio.ensure_future(reload()))
        return 500 if path == "/bad" else 200, "{}"

    sim.group("a").answer = answer
    assert untouched(sim, "a") and asked
    assert sim.node.slots["a"].launch.is_probe_unproven("inference")


def test_a_new_probe_that_has_passed_counts(sim):
    sim.run({"a": slot()})
    sim.reload({"a": slot(health={"inference": {"path": "/infer"}})})
    sim.sleep(1)
    sim.group("a").flags["infer"] = 500
    sim.until(lambda: len(sim.groups("a")) == 2)


@pytest.mark.parametrize("flaw", ["--exit=1", "--exit=0", "--load=9999"])
def test_a_version_that_fails_goes_back_and_one_that_works_stays(sim, flaw):
    sim.run({"a": slot("--v=1"), "b": slot("--v=1")})
    report = sim.reload({"a": slot("--v=2", flaw), "b": slot("--v=2", "--load=60")})
    assert "a did not come up" in report.error and "last good version is back" in report.error
    assert [(result.name, result.ok) for result in report.results] == [("a", False), ("b", True)]
    assert (version(sim, "a"), version(sim, "b"), sim.state("a")) == ("1", "2", "ready")
    assert "rolled back" in sim.shown("a")["drift"] and not sim.shown("b")["drift"]


def test_going_back_takes_back_what_another_slot_was_given(sim):
    sim.run({"a": slot("--v=1", gpus=[0, 1])})
    sim.reload({"a": slot("--v=2", "--load=60", "--exit=1", gpus=[0]), "new": slot(gpus=[1])})
    assert (sim.states(), sim.gpus("a")) == ({"a": "ready"}, [0, 1])


@pytest.mark.parametrize("moment", [0.1, 20, 31])
def test_the_next_daemon_goes_back_too(sim, moment):
    sim.run({"a": slot("--v=1", "--load=5")})
    sim.begin_reload({"a": slot("--v=2", "--load=30", "--exit=1")})
    sim.sleep(moment)
    sim.respawn()
    sim.sleep(600)
    assert (version(sim, "a"), sim.state("a")) == ("1", "ready")


@pytest.mark.parametrize(("flags", "kept"), [([], "3"), (["--exit=1"], "1")])
def test_a_second_reload_need_not_wait_and_falls_back_on_what_last_served(sim, flags, kept):
    sim.run({"a": slot("--v=1")})
    sim.begin_reload({"a": slot("--v=2", "--load=9999")})
    sim.sleep(10)
    began = sim.now
    sim.reload({"a": slot("--v=3", *flags)})
    assert (version(sim, "a"), sim.state("a"), sim.now - began < 60) == (kept, "ready", True)


@pytest.fixture
def included(sim):
    (folder := sim.folder / "conf.d").mkdir()
    for name in "ab":
        (folder / f"{name}.toml").write_text(
            f'[slots.{name}]\nruntime = "command"\ncommand = "true"\n'
        )
    sim.run({"main": slot()}, include=["conf.d/*.toml"])
    sim.act("stop", "b")
    return folder


MISHAPS = {
    "emptied": lambda folder: [file.write_text("") for file in folder.iterdir()],
    "gone": shutil.rmtree,
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_include_that_is_empty_or_gone_removes_no_slot(sim, included, mishap):
    MISHAPS[mishap](included)
    with pytest.raises(ConfigError, match=r"conf\.d.*would go with it"):
        sim.reload()
    assert untouched(sim, "a") and sim.state("b") == "stopped"


@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_boot_without_it_forgets_no_stop(sim, included, mishap, falls_back):
    saved = shutil.copytree(included, sim.folder / "saved")
    sim.loop.call_soon(lambda: sim.node.stop(force=False))
    sim.wait(sim.node.stopped())
    sim.wait(sim.node.close())
    MISHAPS[mishap](included)
    if not falls_back:
        sim.node.paths.fallback.unlink()
    sim.run()
    # Slots whose folder is gone have no workdir, and so could not start as they last ran.
    if falls_back and mishap == "emptied":
        assert sim.states() == {"main": "ready", "a": "ready", "b": "stopped"}
    else:
        sim.reload()
        assert list(sim.states()) == ["main"]
    shutil.copytree(saved, included, dirs_exist_ok=True)
    sim.reload()
    assert sim.states() == {"main": "ready", "a": "ready", "b": "stopped"}


@pytest.mark.parametrize("typo", ["conf.d/*.tml", "confd/*.toml"])
def test_a_misspelt_include_removes_no_slot(sim, included, typo):
    with pytest.raises(ConfigError, match=r"ml: .*a, b would go with it"):
        sim.reload(include=[typo])
    assert untouched(sim, "a") and sim.state("b") == "stopped"


def test_an_include_may_be_narrowed_and_its_last_file_removed(sim, included):
    sim.reload(include=["conf.d/a*.toml"])
    sim.sleep(1)
    assert list(sim.states()) == ["main", "a"]
    (included / "a.toml").unlink()
    sim.reload(include=["conf.d/a*.toml"])
    sim.sleep(1)
    assert list(sim.states()) == ["main"]


def test_a_slot_can_still_be_removed_on_purpose(sim, included):
    (included / "always-empty.toml").touch()
    (included / "a.toml").write_text("[slots]\n")
    (included / "b.toml").unlink()
    sim.reload({})
    sim.sleep(1)
    assert sim.states() == {}


def test_an_emptied_env_file_restarts_nothing(sim):
    (sim.folder / "env").write_text("HF_TOKEN=sesame-1234\n")
    sim.run({"a": slot(env_file="env")})
    (sim.folder / "env").write_text("")
    with pytest.raises(ConfigError, match="is now empty"):
        sim.reload()
    assert untouched(sim, "a")


@pytest.fixture
def engine(sim):
    """A running TP2 slot. Gives its engine's folder."""
    folder = samples.engine_model(sim.folder / "models", tp=2)
    sim.run({"a": {"model_repository": "models", "executable": "true"}}, mpirun="true")
    return folder


def test_no_part_of_a_config_that_is_being_copied_restarts_its_slot(sim, engine):
    config = sim.folder / "models/tensorrt_llm/config.pbtxt"
    whole = config.read_text()
    for length in range(0, len(whole), 7):
        config.write_text(whole[:length])
        with contextlib.suppress(ConfigError):
            sim.reload()
    config.write_text(whole)
    (sim.folder / "models/next").mkdir()
    assert "half copied" in sim.reload().proposal.notes[0]
    assert untouched(sim, "a") and sim.gpus("a") == [0, 1]


def test_an_engine_that_is_replaced_restarts_it_only_once_it_is_whole(sim, engine, monkeypatch):
    samples.engine(engine, tp=4)
    with monkeypatch.context() as copying:
        copying.setattr(
            in_flux.time, "sleep", lambda _: (engine / "rank3.engine").write_text("more")
        )
        assert [change.kind for change in sim.reload().proposal.changes] == ["untouched"]
    assert [change.kind for change in sim.reload().proposal.changes] == ["restarted"]


def test_an_emptied_keys_file_locks_no_one_out_unless_that_is_meant(sim):
    def reload(keys):
        (sim.folder / "keys").write_text(keys)
        sim.write({})
        sim.path.write_text(f'{sim.path.read_text()}\n[gateway]\nport = 9000\nkeys_file = "keys"')
        sim.wait(sim.node.reloader.reload(0))
        return list(sim.node.config.node.gateway.key_names.values())

    sim.start({})
    assert (reload(""), reload("alice=sk-1")) == ([], ["alice"])
    with pytest.raises(ConfigError, match="keys: is now empty"):
        reload("")
    assert list(sim.node.config.node.gateway.key_names.values()) == ["alice"]
    assert reload("# no one") == []


def test_a_dry_run_says_where_the_gateways_clients_must_go(sim):
    def notes(table, dry_run=True):
        sim.write({})
        sim.path.write_text(f"{sim.path.read_text()}\n{table}")
        return sim.wait(sim.node.reloader.reload(0, dry_run=dry_run)).proposal.notes

    sim.start({})
    assert notes("[gateway]\nport = 9000", dry_run=False) == ()
    assert notes('[gateway]\nport = 9001\naddress = "::1"') == (
        "The gateway moves from http://127.0.0.1:9000 to http://[::1]:9001.",
    )
    assert notes("") == ("The gateway stops listening at http://127.0.0.1:9000.",)


def test_a_reload_and_its_dry_run_name_the_keys_that_stop_working(sim):
    def notes(*keys):
        (sim.folder / "keys").write_text("\n".join(keys))
        tried, done = (sim.wait(sim.node.reloader.reload(0, dry_run=dry)) for dry in (True, False))
        assert tried.proposal.notes == done.proposal.notes
        return done.proposal.notes

    sim.start({})
    sim.path.write_text(f'{sim.path.read_text()}\n[gateway]\nport = 9000\nkeys_file = "keys"')
    assert notes("alice=sk-1", "bob=sk-2") == notes("alice=sk-1", "rob=sk-2", "eve=sk-3") == ()
    assert notes("alice=sk-4", "eve=sk-3") == ("Keys that stop working: alice, rob.",)


def test_a_restart_ends_no_healthy_server_whose_model_is_gone(sim, engine):
    (sim.folder / "models").rename(sim.folder / "moved")
    with pytest.raises(Refused, match=r"a could not start again, so nothing .*models"):
        sim.act("restart", "a")
    assert untouched(sim, "a")
    (sim.folder / "moved").rename(sim.folder / "models")
    assert sim.act("restart", "a")[0].ok and len(sim.groups("a")) == 2


def test_a_misspelt_mpirun_costs_no_server_at_a_boot(sim, engine):
    sim.write(mpirun="mpirnu")
    sim.reboot()
    sim.sleep(60)
    assert (sim.state("a"), sim.node.config.node.mpirun) == ("ready", "true")
    assert sim.node.reloader.was_refused


FAILING_STARTS = {
    "start_timeout: .* took 30": {"start_timeout": "3s"},
    "health.path: .* 404 to /typo": {"health": {"path": "/typo"}},
}


@pytest.mark.parametrize("cause", FAILING_STARTS)
def test_an_edit_that_the_next_start_would_fail_is_refused_and_costs_no_boot(sim, cause):
    run(sim, web())
    with pytest.raises(ConfigError, match=cause):
        sim.reload(web(**FAILING_STARTS[cause]))
    assert untouched(sim, "web")
    for seconds in (100, 60):
        sim.reboot()
        sim.sleep(seconds)
        assert sim.state("web") == "ready" and "held out" in sim.shown("web")["drift"]


def test_a_start_timeout_that_is_long_enough_applies_in_place_and_stays(sim):
    run(sim, web())
    assert sim.reload(web(start_timeout="40s")).error is None and not sim.node.plan.goals
    assert untouched(sim, "web")
    sim.write(web(start_timeout="35s"))
    sim.reboot()
    sim.sleep(60)
    assert (sim.node.slots["web"].current.settings.start_timeout, sim.node.plan.goals) == (35, {})


def test_a_restart_ends_no_suspended_sleeper_whose_files_are_gone(sim, driver):
    (folder := sim.folder / "work").mkdir()
    begin(sim, on_demand("a", sleep="checkpoint", workdir=str(folder)), 1)
    served(sim, "a")
    sim.until_state("a", "sleeping")
    folder.rmdir()
    with pytest.raises(Refused, match="nothing was restarted"):
        sim.act("restart", "a")
    assert sim.group("a").running


def test_a_sleeper_sleeps_on_with_too_short_a_start_timeout_and_goes_back_at_its_wake(sim):
    begin(sim, on_demand("a"), 1)
    served(sim, "a")
    sim.sleep(100)
    assert sim.reload(on_demand("a", start_timeout="1s")).error is None
    sim.sleep(100)
    assert len(sim.groups("a")) == 1
    served(sim, "a")
    assert "held out" in sim.shown("a")["drift"]


def test_a_boot_goes_back_from_an_inference_probe_that_has_never_passed(sim):
    run(sim, web())
    sim.reload(web(health={"inference": {"path": "/infer", "expect": "nonsense"}}))
    sim.sleep(600)
    sim.reboot()
    sim.sleep(2000)
    assert sim.state("web") == "ready" and "held out" in sim.shown("web")["drift"]


@pytest.mark.parametrize("gpus", [1, [0]])
def test_no_change_stops_a_server_on_a_cordoned_card_that_has_nowhere_to_go(sim, gpus):
    run(sim, web("--v=1", gpus=gpus), virtual_gpus=1)
    sim.reload(web("--v=2", gpus=gpus))
    sim.cordon(0)
    with pytest.raises(ConfigError, match=r"is cordoned .* would be stopped"):
        sim.reload(web("--v=3", gpus=gpus))
    with pytest.raises(ConfigError, match="is cordoned"):
        sim.rollback("web")
    sim.write(web("--v=2", gpus=gpus))
    for dry_run in (True, False):
        with pytest.raises(ConfigError, match=r"is cordoned .* would be stopped"):
            sim.wait(sim.node.reloader.reload(0, only="web", force=True, dry_run=dry_run))
    assert (sim.state("web"), running(sim, "web")) == ("ready", ["2"])


@pytest.mark.parametrize("front", [9000, None])
@pytest.mark.parametrize("force", [False, True])
def test_a_cordon_during_a_rollout_costs_no_replica_that_has_nowhere_to_go(sim, force, front):
    run(sim, web("--v=1", replicas=2, front=front), virtual_gpus=2)
    sim.write(web("--v=1" if force else "--v=2", replicas=2, front=front))
    rollout = sim.begin(sim.node.reloader.reload(0, only="web", force=force))
    sim.sleep(10)
    sim.cordon(*sim.gpus("web-2"))
    assert "is cordoned" in sim.wait(rollout).error
    assert set(sim.states().values()) == {"ready"} and len(sim.groups("web-2")) == 1


@pytest.mark.parametrize("front", [9000, None])
def test_a_forced_rollout_moves_a_slot_off_a_cordoned_card(sim, front):
    run(sim, web("--v=1", front=front), virtual_gpus=2)
    sim.cordon(0)
    assert sim.wait(sim.node.reloader.reload(0, only="web", force=True)).error is None
    assert (sim.state("web"), sim.gpus("web")) == ("ready", [1])


@pytest.mark.parametrize("card", [0, 1])
@pytest.mark.parametrize(("flaws", "version"), [((), "2"), (("--exit=1",), "1")])
def test_a_replica_that_lacks_a_gpu_keeps_no_change_from_the_others(sim, card, flaws, version):
    run(sim, web("--v=1", replicas=2), virtual_gpus=2)
    sim.cordon(card, drain=True)
    error = sim.reload(web("--v=2", *flaws, replicas=2)).error
    assert bool(error) == bool(flaws) and "fails too" not in (error or "")
    sim.wait(sim.node.commands.uncordon(sim.node.gpus.find(str(card)), 0))
    sim.until_ready()
    assert running(sim, "web-1") == running(sim, "web-2") == [version]


def test_a_boot_goes_back_from_a_misspelt_model_that_came_with_a_new_key(sim, tmp_path):
    sim.backend.new_group = LlmGroup
    run(sim, {"a": llm("vllm", model=write_model(tmp_path), env={"VLLM_API_KEY": "sk-old-1111"})})
    sim.write({"a": llm("vllm", model="/none", env={"VLLM_API_KEY": "sk-new-2222"})})
    sim.reboot()
    sim.sleep(60)
    assert (sim.state("a"), sim.group("a").spec.env["VLLM_API_KEY"]) == ("ready", "sk-new-2222")


@pytest.mark.parametrize(
    "edit", [{"start_timeout": "10m"}, {"health": {"inference": {"path": "/typo", "body": {}}}}]
)
def test_a_server_that_rejects_its_probe_keeps_an_edit_that_needs_no_restart(sim, edit):
    bad = {"health": {"inference": {"path": "/typo"}}}
    run(sim, web(**bad))
    assert sim.reload(web(**bad | edit)).error is None
    assert untouched(sim, "web") and (sim.shown("web")["drift"], sim.node.plan.goals) == (None, {})


def test_a_reload_warns_once_of_the_cordon_that_a_changed_slot_waits_for(sim):
    run(sim, web("--v=1"), virtual_gpus=1)
    sim.cordon(0, drain=True)
    assert len(sim.dry_run(web("--v=2")).proposal.notes) == 1


def test_a_pin_of_its_own_card_hides_no_edit_that_the_next_start_would_fail(sim):
    run(sim, web(gpus=1))
    with pytest.raises(ConfigError, match="start_timeout"):
        sim.reload(web(gpus=sim.gpus("web"), start_timeout="3s"))


def test_a_sleeper_that_is_renamed_with_too_short_a_start_timeout_goes_back(sim):
    begin(sim, on_demand("a"), 1)
    served(sim, "a")
    sim.sleep(100)
    assert sim.reload(on_demand("b", front=9000, start_timeout="1s")).error
    assert list(sim.states()) == ["a"]


@pytest.mark.parametrize("edit", FAILING_STARTS.values(), ids=["timeout", "path"])
def test_a_stopped_slot_goes_back_from_an_edit_that_fails_its_start(sim, edit):
    run(sim, web())
    sim.act("stop", "web")
    assert sim.reload(web(**edit)).error is None
    sim.act("start", "web", wait=False)
    sim.sleep(100)
    assert sim.state("web") == "ready" and "held out" in sim.shown("web")["drift"]


def test_a_stopped_slot_that_last_failed_keeps_an_edit_of_its_probe(sim):
    run(sim, web())
    sim.group("web").exit(1)
    sim.sleep(0.01)
    sim.act("stop", "web")
    assert sim.reload(web(health={"path": "/other"})).error is None
    assert sim.act("start", "web")[0].ok
    sim.sleep(5)
    assert (sim.shown("web")["drift"], sim.node.plan.goals) == (None, {})


@pytest.mark.parametrize(("path", "is_kept"), [("/typo", False), ("/other", True)])
def test_a_sleeper_keeps_a_way_back_until_its_new_route_answers(sim, driver, path, is_kept):
    begin(sim, on_demand("a", sleep="checkpoint"), 1)
    sim.patience = 3000
    served(sim, "a")
    sim.sleep(100)
    with pytest.raises(ConfigError, match="start_timeout"):
        sim.reload(on_demand("a", sleep="checkpoint", start_timeout="1s"))
    edited = on_demand("a", sleep="checkpoint", health={"path": path}, start_timeout="20s")
    assert sim.reload(edited).error is None
    served(sim, "a")
    sim.sleep(15)
    assert bool(sim.node.plan.goals) != is_kept
    sim.group("a").exit(1)
    sim.sleep(1)
    served(sim, "a")
    assert (sim.shown("a")["drift"] is None) == is_kept


def test_a_boot_goes_back_from_headers_that_the_server_turns_away(sim):
    sim.backend.new_group = LlmGroup
    run(sim, {"a": llm("vllm", "--api-key=sk-right-1111")})
    wrong = {"headers": {"Authorization": "Bearer ${KEY}"}}
    sim.write({"a": llm("vllm", "--api-key=sk-right-1111", health=wrong)})
    sim.reboot()
    sim.sleep(100)
    assert sim.node.slots["a"].current.settings.health.headers == {}
    assert (sim.state("a"), sim.shown("a")["warnings"]) == ("ready", [])


@pytest.mark.parametrize(("flaws", "version"), [((), "2"), (("--exit=1",), "1")])
def test_a_slot_that_waits_for_its_gpu_takes_an_edit_untested(sim, flaws, version):
    run(sim, web("--v=1"), virtual_gpus=1)
    sim.cordon(0, drain=True)
    assert sim.reload(web("--v=2", *flaws)).error is None
    sim.wait(sim.node.commands.uncordon(sim.node.gpus.find("0"), 0))
    sim.sleep(200)
    assert running(sim, "web") == [version]


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_restart_leaves_a_cordoned_card_only_for_another(sim, gpus):
    run(sim, web(), virtual_gpus=gpus)
    sim.cordon(0)
    with pytest.raises(Refused, match="is cordoned") if gpus == 1 else contextlib.nullcontext():
        sim.act("restart", "web")
    assert (sim.state("web"), sim.gpus("web")) == ("ready", [gpus - 1])


def test_a_new_version_with_a_wrong_route_goes_back_as_soon_as_it_has_loaded(sim):
    run(sim, web("--v=1"))
    began = time.monotonic()
    error = sim.reload(web("--v=2", health={"path": "/typo"})).error
    assert "answers 404 to its new health.path, /typo" in error and time.monotonic() - began < 100
    assert (sim.state("web"), running(sim, "web")) == ("ready", ["1"])


def test_a_first_version_that_lacks_its_route_has_all_of_start_timeout(sim):
    sim.start(web(health={"path": "/typo"}))
    sim.sleep(1000)
    assert sim.state("web") == "starting" and len(sim.groups("web")) == 1


def test_fewer_replicas_may_not_leave_only_stopped_ones(sim):
    run(sim, web(replicas=3))
    sim.act("stop", "web-1")
    sim.act("stop", "web-2")
    with pytest.raises(ConfigError, match=r"web-3 would go, .* Start web-1 first, or stop web-3"):
        sim.reload(web(replicas=2))
    assert untouched(sim, "web-3")
    sim.act("start", "web-2")
    assert sim.reload().error is None
    assert sim.states() == {"web-1": "stopped", "web-2": "ready"}


@pytest.mark.parametrize("then", ["crash", "boot"])
@pytest.mark.parametrize(("timeout", "is_kept"), [("1s", False), ("3s", True)])
def test_too_short_a_health_timeout_costs_no_server(sim, then, timeout, is_kept):
    run(sim, web("--lag=2"))
    assert sim.reload(web("--lag=2", health={"timeout": timeout})).error is None
    assert untouched(sim, "web")
    sim.reboot() if then == "boot" else sim.group("web").exit(1)
    sim.sleep(100)
    assert (sim.state("web"), sim.shown("web")["drift"] is None) == ("ready", is_kept)


def test_a_new_version_with_too_short_a_health_timeout_goes_back_and_says_so(sim):
    run(sim, web("--v=1", "--lag=2"))
    began = sim.now
    error = sim.reload(web("--v=2", "--lag=2", health={"timeout": "1s"})).error
    assert "its new health.timeout is 1s" in error and sim.now - began < 100
    assert (sim.state("web"), running(sim, "web")) == ("ready", ["1"])


@pytest.mark.parametrize(("expect", "version"), [("nonsense", "1"), ("{}", "2")])
def test_a_probe_that_has_never_passed_is_no_part_of_the_way_back(sim, expect, version):
    run(sim, web("--v=1"), virtual_gpus=1)
    health = {"inference": {"path": "/infer", "expect": expect}}
    assert sim.reload(web("--v=1", health=health)).error is None
    assert untouched(sim, "web") and bool(sim.node.plan.goals) == (expect == "nonsense")
    assert "fails too" not in (sim.reload(web("--v=2", health=health)).error or "")
    sim.sleep(600)
    assert (sim.state("web"), running(sim, "web")) == ("ready", [version])
    assert sim.shown("web")["warnings"] == []
