"""What a front is told, and changes that start the new server first. On a virtual clock."""

import asyncio
import json
import math

import pytest

from tests.support.scenes import PROBED, behind, ever_behind, numbers, run, web
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError
from trtllmd.diagnose import failures
from trtllmd.front.routes import FrontError
from trtllmd.node.errors import NotFound, Refused
from trtllmd.slot.health import processes


def test_a_node_with_no_front_runs_no_proxy(sim):
    sim.run({"a": slot()})
    sim.reload({"a": slot("--v=2")})
    assert (sim.proxy.tables, sim.shown("a")["front"]) == ([], None)


def test_requests_wait_only_while_a_server_is_on_its_way(sim):
    def told():
        sim.sleep(1)
        route = sim.proxy.routes["web"]
        return len(route.servers), route.holds, route.reason

    sim.start(web("--v=1", restart={"max_failures": 1}))
    assert told() == (0, True, "the model is starting")
    sim.until_ready()
    assert told()[:2] == (1, True)
    sim.group("web").exit(3)
    assert told() == (0, False, "the model has failed")
    assert sim.shown("web")["reason"].startswith("the server exited")
    sim.act("stop", "web")
    assert told() == (0, False, "the model is stopped")


@pytest.mark.parametrize("was", ["ready", "unhealthy"])
def test_requests_wait_from_the_moment_that_a_rank_is_lost(sim, monkeypatch, was):
    lost = asyncio.Event()

    async def first_loss(_):
        await lost.wait()
        return failures.rank_gone(1)

    monkeypatch.setattr(processes, "first_loss", first_loss)
    run(sim, web("--v=1", health={"failures": 3, "interval": "10s"}))
    sim.group("web").listening = was == "ready"
    sim.until_state("web", was)
    sim.sleep(0.1)
    assert behind(sim) == ["1"]
    lost.set()
    sim.sleep(0.1)
    assert sim.group("web").running and "rank 1" in sim.shown("web")["reason"]
    assert (behind(sim), sim.proxy.routes["web"].holds) == ([], True)


def test_a_drain_waits_for_the_fronts_count(sim):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 2
    stop = sim.begin_act("stop", "web")
    sim.sleep(20)
    assert (behind(sim), sim.group("web").signals) == ([], [])
    sim.proxy.in_flight.clear()
    began = sim.now
    assert sim.wait(stop)[0].warning is None and sim.now - began < 3

    sim.act("start", "web")
    sim.proxy.in_flight["web.2"] = 2
    assert "cut 2 requests" in sim.act("stop", "web")[0].warning


@pytest.mark.parametrize("trouble", ["a pause", "a pause in drain_delay", "no count"])
def test_the_daemons_own_trouble_in_a_drain_cuts_no_request(sim, trouble):
    run(sim, web("--v=1", drain_delay="5s"))
    sim.proxy.in_flight["web.1"] = 1
    stop = sim.begin_act("stop", "web")
    sim.sleep(1 if "drain_delay" in trouble else 10)
    if trouble == "no count":  # The daemon has no descriptor, or its folder hangs.
        sim.proxy.deaf_until = sim.now + 10
    else:
        sim.loop.pause(100)
    sim.sleep(20)
    assert sim.group("web").signals == []
    sim.proxy.in_flight.clear()
    assert sim.wait(stop)[0].warning is None


def test_the_requests_that_ended_with_their_proxy_are_not_blamed_on_a_stop(sim):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 1
    stop = sim.begin_act("stop", "web")
    sim.sleep(5)
    sim.proxy.pid, sim.proxy.deaf_until = None, math.inf
    assert sim.wait(stop)[0].warning is None


@pytest.mark.parametrize("others_wait", [False, True])
def test_a_stalled_upload_is_cut_early_only_if_other_requests_wait(sim, others_wait):
    run(sim, web("--v=1"))
    sim.proxy.stall("web.1")
    began, restart = sim.now, sim.begin_act("restart", "web")
    sim.sleep(1)
    sim.proxy.waiting["web"] = int(others_wait)
    assert ("1 upload that had stalled" in sim.wait(restart)[0].warning) == others_wait
    assert sim.groups("web")[0].signals[0][0] - began == pytest.approx(
        10 if others_wait else 55, abs=2
    )


def test_the_time_without_a_daemon_is_not_taken_from_a_drain(sim):
    run(sim, web("--v=1"))
    group, sim.proxy.in_flight["web.1"] = sim.group("web"), 1
    sim.act("stop", "web", wait=False)
    sim.sleep(1)
    sim.respawn(after=600)
    sim.sleep(5)
    assert group.running and group.signals == []
    sim.proxy.in_flight.clear()
    sim.until_state("web", "stopped")
    assert group.status().returncode == 0


@pytest.mark.parametrize("deaf", [0.01, 0.7, 3600])
def test_a_drain_gives_a_deaf_front_a_moment(sim, deaf):
    run(sim, web("--v=1"))
    group, began = sim.group("web"), sim.now
    sim.proxy.deaf_until = began + deaf
    sim.act("stop", "web")
    signalled = group.signals[0][0]
    told = [when for when, table in sim.proxy.tables if not behind(sim, table)]
    assert signalled < began + 3 and (deaf > 3 or (told and told[0] <= signalled))


def test_the_next_launch_waits_until_a_slow_front_has_forgotten_the_port(sim):
    """HAProxy would find the port open again, and take the loading server for the dead one."""
    run(sim, web("--v=1"))
    sim.proxy.seconds_to_serve = 8
    sim.group("web").kill()
    sim.until(lambda: len(sim.groups("web")) == 2)
    assert behind(sim) == []


@pytest.mark.parametrize("dies", ["under this daemon", "with the last daemon"])
def test_the_next_launch_waits_until_a_deaf_front_has_forgotten_the_port(sim, dies):
    run(sim, web("--v=1"))
    sim.proxy.deaf_until = sim.now + 25
    sim.loop.call_later(1, sim.group("web").kill)
    if dies == "with the last daemon":
        sim.respawn(after=2)
    assert sim.until(lambda: len(sim.groups("web")) == 2) < 30
    assert behind(sim) == []


def test_a_front_that_stays_deaf_keeps_a_server_down_for_only_a_minute(sim):
    run(sim, web("--v=1"))
    sim.proxy.deaf_until = math.inf
    sim.group("web").kill()
    assert 60 <= sim.until(lambda: len(sim.groups("web")) == 2) < 65


def test_a_front_that_has_dropped_the_server_and_then_failed_holds_up_no_launch(sim):
    async def with_a_full_disk(routes):
        await serve(routes)
        raise FrontError("can't keep HAProxy's files")

    run(sim, web("--v=1"))
    serve, sim.proxy.serve = sim.proxy.serve, with_a_full_disk
    sim.group("web").kill()
    assert sim.until(lambda: len(sim.groups("web")) == 2) < 5


def test_a_deaf_front_holds_up_no_shutdown_and_is_not_taken_for_a_slow_server(sim):
    run(sim, web("--v=1", stop_timeout="10s"))
    sim.proxy.deaf_until = math.inf
    assert sim.act("restart", "web")[0].warning is None
    began = sim.now
    sim.reboot()
    assert sim.now - began < 5


def test_a_front_can_come_back_while_the_proxy_is_still_closing_its_port(sim):
    run(sim, web("--v=1"))
    sim.proxy.seconds_to_serve = 8
    sim.backend.obstacles[9000] = "port 9000 is held by pid 1 (haproxy)"
    sim.reload(web("--v=1", front=None))
    assert sim.reload(web("--v=1")).proposal.changes[0].kind == "updated"
    sim.reload(web("--v=1", front=None))
    sim.sleep(60)
    with pytest.raises(ConfigError, match="port 9000 is held"):
        sim.reload(web("--v=1"))


def test_a_server_that_is_not_known_as_ready_finishes_the_fronts_requests_too(sim):
    sim.start(web("--v=1"))
    sim.sleep(5)
    sim.proxy.in_flight["web.1"] = 1
    stop = sim.begin_act("stop", "web")
    sim.sleep(5)
    assert sim.group("web").signals == []
    sim.proxy.in_flight.clear()
    assert sim.wait(stop)[0].warning is None


def test_adding_and_removing_a_front_restarts_nothing(sim):
    run(sim, web("--v=1", front=None))
    assert sim.reload(web("--v=1")).proposal.changes[0].kind == "updated"
    sim.sleep(1)
    assert behind(sim) == ["1"]
    sim.reload(web("--v=1", front=None))
    sim.sleep(1)
    assert (sim.proxy.pid, len(sim.groups("web"))) == (None, 1)


@pytest.mark.parametrize("port", [8000, 9001, 9500])
def test_a_front_that_could_not_listen_is_refused(sim, port):
    run(sim, web("--v=1", front=None) | {"b": slot(front=9001)})
    sim.backend.obstacles[9500] = "port 9500 is held by pid 7"
    with pytest.raises(ConfigError, match=f"front.*port {port}"):
        sim.reload(sim.slots | {"c": slot(front=port)})


def test_the_new_server_starts_first_and_keeps_its_place(sim):
    run(sim, web("--v=1", gpus=2))
    reload = sim.begin_reload(web("--v=2", gpus=2))
    sim.sleep(10)
    copy = sim.shown("web")["other_copy"]
    assert (sim.state("web"), copy["role"], copy["state"]) == ("ready", "new", "starting")
    assert sim.wait(reload).error is None and ever_behind(sim) == [["1"], ["2"]]
    assert (sim.gpus("web"), sim.shown("web")["other_copy"]) == ([2, 3], None)
    assert sim.reload().proposal.changes[0].kind == "untouched"
    assert sim.reload(web("--v=3", gpus=2)).error is None and sim.gpus("web") == [0, 1]


@pytest.mark.parametrize("flaw", ["--exit=1", "--infer=500", "--infer=400"])
def test_a_bad_version_never_touches_the_old_one(sim, flaw):
    run(sim, web("--v=1"))
    assert "was never stopped" in sim.reload(web("--v=2", flaw)).error
    assert ever_behind(sim) == [["1"]] and len(sim.backend.servers()) == 1
    shown = sim.shown("web")
    assert (shown["restarts"], shown["launch"], bool(shown["drift"])) == (0, 1, True)
    assert sim.act("start", "web")[0].ok and sim.node.slots["web"].history.stored.outage is None


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"gpus": 5}, "too few GPUs are free"),
        ({"gpus": [3]}, "its GPUs are pinned"),
        ({"ports": {"http": 8500}}, "its ports are pinned"),
    ],
)
def test_with_no_room_requests_are_held_and_the_weights_read_first(sim, settings, why):
    (sim.folder / "weights").mkdir()
    (sim.folder / "link").symlink_to("weights")
    run(sim, web("--v=1", **settings))
    sim.write(web("--v=2", "--model=link", **settings))
    effect = sim.wait(sim.node.reloader.reload(0, dry_run=True)).effects["web"]
    assert f"in place, as {why}; requests wait at the front for up to 5m" in effect
    assert sim.reload().error is None and ever_behind(sim) == [["1"], [], ["2"]]
    assert all(table["web"].holds for _, table in sim.proxy.tables)
    assert sim.backend.reads == [([str(sim.folder / "weights")], 1)]


def test_one_spare_gpu_serves_a_whole_set_and_its_way_back(sim):
    run(sim, web("--v=1", replicas=3), virtual_gpus=4)
    assert sim.reload(web("--v=2", replicas=3)).error is None
    assert min(map(len, ever_behind(sim))) == 3 and behind(sim) == ["2"] * 3

    reload = sim.begin_reload(web("--v=3", replicas=3))
    sim.until(lambda: len(sim.groups("web-3")) == 3)
    sim.group("web-3").exit(1)
    assert "The last good version is back" in sim.wait(reload).error
    assert min(map(len, ever_behind(sim))) == 3 and behind(sim) == ["2"] * 3


@pytest.mark.parametrize(("before", "after"), [(None, 2), (2, None), (2, 3), (3, 1)])
@pytest.mark.parametrize("gpus", [3, 8])
def test_a_change_of_replicas_always_leaves_a_server(sim, before, after, gpus):
    run(sim, web("--v=1", replicas=before), virtual_gpus=gpus)
    assert sim.reload(web("--v=1", replicas=after)).error is None
    assert all(ever_behind(sim)) and len(behind(sim)) == len(sim.backend.servers()) == (after or 1)


def test_a_bad_version_with_more_replicas_leaves_the_old_slot(sim):
    run(sim, web("--v=1"))
    assert sim.reload(web("--v=2", "--exit=1", replicas=2)).error
    assert ever_behind(sim) == [["1"]] and list(sim.states()) == ["web"]


def test_a_drained_gpu_is_left_only_once_the_new_server_answers(sim):
    run(sim, web("--v=1"))
    assert [one.ok for one in sim.cordon(0, drain=True)] == [True]
    assert (sim.gpus("web"), ever_behind(sim), len(sim.backend.servers())) == ([1], [["1"]], 1)


@pytest.mark.parametrize("trouble", ["fails", "is blocked"])
def test_a_drain_whose_new_copy_does_not_come_up_fails_and_stops_no_server(sim, trouble):
    run(sim, web("--v=1"))
    if trouble == "is blocked":
        sim.backend.obstacles["web"] = "the engine is down"
    drain = sim.begin_cordon(0, drain=True)
    if trouble == "fails":
        sim.until(lambda: len(sim.groups("web")) == 2)
        sim.group("web").exit(1)
    [result] = sim.wait(drain)[1]
    cause = "exited" if trouble == "fails" else "the engine is down"
    assert not result.ok and "it stays on the card" in result.reason and cause in result.reason
    sim.respawn()
    sim.sleep(300)
    assert (sim.gpus("web"), ever_behind(sim), len(sim.backend.servers())) == ([0], [["1"]], 1)
    assert sim.groups("web")[0].signals == [] and sim.node.gpus.cordons

    sim.backend.obstacles.clear()
    assert [one.ok for one in sim.cordon(0, drain=True)] == [True]
    assert (sim.gpus("web"), ever_behind(sim)) == ([1], [["1"]])


def test_a_drain_that_was_called_off_does_not_cost_the_next_change_its_spare_gpu(sim):
    run(sim, web("--v=1", "--stop=20", start_timeout="60s", health=PROBED | {"failures": 99}))
    sim.begin_cordon(0, drain=True)
    sim.until(lambda: len(sim.groups("web")) == 2)
    sim.group("web").flags["infer"] = 500
    sim.until(lambda: sim.shown("web")["other_copy"]["state"] == "stopping")
    sim.wait(sim.node.commands.uncordon(sim.node.gpus.find("0"), 0))
    sim.until(lambda: len(sim.backend.servers()) == 1)
    assert sim.reload(web("--v=2")).error is None
    assert ever_behind(sim) == [["1"], ["2"]]


@pytest.mark.parametrize("front", [9000, None])
def test_a_forced_rollout_is_a_rolling_restart(sim, front):
    run(sim, web("--v=1", replicas=2, front=front))
    assert sim.wait(sim.node.reloader.reload(0, only="web", force=True)).error is None
    assert [len(sim.groups(name)) for name in sim.states()] == [2, 2]
    assert not front or min(map(len, ever_behind(sim))) == 2


def test_the_old_copy_may_crash_meanwhile(sim):
    run(sim, web("--v=1"))
    reload = sim.begin_reload(web("--v=2"))
    sim.sleep(10)
    sim.groups("web")[0].exit(1)
    assert sim.wait(reload).error is None
    assert ever_behind(sim)[-1] == ["2"] and len(sim.backend.servers()) == 1
    assert sorted(group.spec.launch for group in sim.groups("web")) == [1, 2, 3]


@pytest.mark.parametrize("flaw", [(), ("--exit=1",)])
@pytest.mark.parametrize("moment", [0, 0.001, 10, 30.1, 31, 32.5, 45, 62.5, 64, 90])
@pytest.mark.slow
def test_a_daemon_that_dies_at_any_instant_finishes_the_change(sim, moment, flaw):
    run(sim, web("--v=1", replicas=2), virtual_gpus=3)
    sim.begin_reload(web("--v=2", *flaw, replicas=2))
    sim.until(lambda: sim.node.plan.goals)
    sim.wait(sim.node.flush())
    sim.sleep(moment)
    sim.respawn(after=1)
    sim.until(lambda: not sim.node.plan.goals)
    assert min(map(len, ever_behind(sim))) == 2 and len(sim.backend.servers()) == 2
    assert behind(sim) == ["1" if flaw else "2"] * 2


@pytest.mark.parametrize("verbs", [(), ("stop",), ("stop", "start")])
def test_a_slot_whose_only_group_is_a_retired_copy_keeps_its_own_orders(sim, verbs):
    run(sim, web("--v=1"))
    sim.proxy.in_flight["web.1"] = 1  # so that it drains for long
    sim.begin_reload(web("--v=2"))
    sim.until(lambda: behind(sim) == ["2"])
    sim.respawn()
    sim.groups("web")[-1].exit(1)
    sim.until(lambda: sim.node.plan.blueprints["web"].assignment.lane == 0)
    for verb in verbs:
        sim.act(verb, "web", wait=False)
    sim.respawn()
    sim.proxy.in_flight.clear()
    sim.sleep(60)
    assert (sim.state("web"), behind(sim)) == (
        ("stopped", []) if verbs == ("stop",) else ("ready", ["1"])
    )


def test_the_last_five_versions_that_served_are_kept(sim):
    run(sim, web("--v=1"))
    for version in range(2, 8):
        sim.reload(web(f"--v={version}"))
    sim.reload(web("--v=8", "--exit=1"))
    sim.reload(web("--v=7", stop_timeout="1s"))
    sim.respawn()
    assert numbers(sim) == [(number, "reload", ("command",)) for number in (7, 6, 5, 4, 3)]
    sim.reload({})
    sim.sleep(5)
    assert list((sim.folder / "state/versions").iterdir()) == []


def test_a_rollback_needs_no_file_and_shows_as_drift(sim):
    run(sim, web("--v=1", replicas=2))
    with pytest.raises(Refused, match="none to go back to"):
        sim.rollback("web")
    sim.reload(web("--v=2", replicas=2))
    sim.sleep(5)
    sim.path.write_text("broken")
    assert sim.rollback("web").error is None
    assert min(map(len, ever_behind(sim))) == 2 and behind(sim) == ["1", "1"]
    assert [how for _, how, _ in numbers(sim)] == ["rollback", "reload"]
    assert "rolled back to former version 1" in sim.shown("web-2")["drift"]
    with pytest.raises(NotFound, match="no version 9"):
        sim.rollback("web", to=9)
    assert {c.kind for c in sim.reload(web("--v=1", replicas=2)).proposal.changes} == {"untouched"}
    assert sim.shown("web-2")["drift"] is None


def test_no_secret_is_stored_and_a_rollback_uses_todays(sim):
    def version(number, secret, **more):
        (sim.folder / "env").write_text(f"FILE_KEY=file-{secret}\n")
        flags = (f"--v={number}", "--api-key", f"flag-{secret}", f"--token=k{secret[0]}")
        return web(*flags, env={"HF_TOKEN": f"env-{secret}", **more}, env_file="env")

    run(sim, version(1, "first"))
    sim.reload(version(2, "second", DB_PASSWORD="only-second"))
    sim.sleep(5)
    stored = "".join(path.read_text() for path in (sim.folder / "state").rglob("*.json*"))
    assert "--v=1" in stored and not any(word in stored for word in ("-first", "-second", "=kf"))
    sim.rollback("web")
    spec = sim.group("web").spec
    assert spec.argv[-4:] == ("--v=1", "--api-key", "flag-second", "--token=ks")
    assert (spec.env["HF_TOKEN"], spec.env["FILE_KEY"]) == ("env-second", "file-second")
    sim.sleep(5)
    with pytest.raises(Refused, match=r"secret in env\.DB_PASSWORD"):
        sim.rollback("web")


@pytest.mark.parametrize("runtime", ["command", "vllm"])
def test_a_flipped_link_is_drift_until_a_rollout_follows_it(sim, runtime):
    def flip(target):
        (sim.folder / target).mkdir(exist_ok=True)
        (sim.folder / target / "config.json").write_text("{}")
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    def drift():
        sim.wait(sim.node.status.refresh())
        return [sim.shown(name)["drift"] for name in sim.states()]

    link = sim.folder / "current"
    flip("v1")
    vllm = {"runtime": "vllm", "executable": "true", "model": link, "replicas": 2}
    run(sim, {"web": vllm} if runtime == "vllm" else web(f"--model={link}", replicas=2))
    assert drift() == [None, None]
    flip("v2")
    if runtime == "command":
        sim.reload()  # it restarts nothing, and forgets nothing
    assert all(f"now leads to {sim.folder}/v2, and it runs" in text for text in drift())
    assert sim.reload(only="web").error is None and drift() == [None, None]
    if runtime == "vllm":
        sim.sleep(5)
        assert sim.rollback("web").error is None
        assert sim.shown("web-1")["model_path"] == str(sim.folder / "v1")


@pytest.mark.parametrize(("memory", "reads"), [(2**36, 1), (None, 0)])
def test_no_weights_are_read_ahead_for_a_gpu_that_uses_the_hosts_memory(sim, memory, reads):
    gpus = [{"index": 0, "uuid": "GPU-0", "memory_bytes": memory}]
    (sim.folder / "gpus.json").write_text(json.dumps({"source": "file", "gpus": gpus}))
    (sim.folder / "link").symlink_to(sim.folder)
    run(sim, web("--v=1"), virtual_gpus=None, inventory=sim.folder / "gpus.json")
    assert sim.reload(web("--v=2", "--model=link")).error is None
    assert len(sim.backend.reads) == reads
