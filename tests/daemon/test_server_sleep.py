"""A server's own sleep, behind a real HAProxy. The servers and the driver are stand-ins."""

import gzip
import http.client
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.daemon.test_front import listening
from tests.support import fake_cuda, gpu_node, sleeping_server
from tests.support.daemon import exchange
from tests.support.load import Load
from tests.support.programs import program
from tests.support.waiting import PATIENCE, alive, until

nvml, stranger = gpu_node.nvml, gpu_node.stranger
CONTEXT, WEIGHTS = sleeping_server.UNDER_A_DRIVER


@pytest.fixture
def faults(node):
    (folder := node.folder / "faults").mkdir()
    node.env["FAULTS"] = str(folder)
    return folder


@pytest.fixture
def guest(node, nvml, faults):
    """Makes the settings of an on-demand slot on GPU 0."""
    internal = [node.ports.take() for _ in range(4)]
    node.settings |= {"haproxy": program("haproxy"), "internal_ports": "{0}-{3}".format(*internal)}

    def make(runtime="vllm", sleep="server", **settings):
        usual = sleeping_server.slot(node.folder, runtime, gpus=[0])
        on_demand = {"min_awake": 0, "sleep": sleep}
        return usual | {"front": node.ports.take(), "on_demand": on_demand} | settings

    return make


def post(port, path="/v1/completions", **body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    return exchange(connection, "POST", path, body)


def pid_behind(slot):
    reply = post(slot["front"])
    assert reply.status == 200 and "NaN" not in reply.text, reply
    return reply.json["pid"]


def begin(node, **slots):
    node.start(slots)
    until(lambda: node.status()["daemon"]["haproxy_pid"], "HAProxy")
    for slot in slots.values():
        listening(slot["front"], "/health")


def sleep(node, name="a"):
    assert node.ctl("sleep", name).stdout == f"{name}: sleeping\n"


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_a_sleeper_whose_record_is_lost_gets_no_request_and_starts_cold(node, guest, runtime):
    begin(node, a=(a := guest(runtime)))
    sleeper, daemon = pid_behind(a), node.daemon_pid
    sleep(node)
    os.kill(daemon, signal.SIGSTOP)
    shutil.rmtree(node.runtime_dir)
    os.kill(daemon, signal.SIGKILL)
    until(lambda: not alive(sleeper), "the sleeper to end")
    assert pid_behind(a) != sleeper
    assert node.slot("a")["last_failure"] is None


@pytest.mark.parametrize(("runtime", "gpus"), [("vllm", [0]), ("sglang", [0, 1])])
def test_two_that_fill_a_card_swap_under_load_and_keep_their_processes(
    node, guest, faults, runtime, gpus
):
    if runtime == "vllm":
        (faults / "unseen").touch()
    args = ["--admin-api-key", "only-for-the-admin"] * (runtime == "sglang")
    a, b = (guest(runtime, gpus=gpus, args=args) for _ in "ab")
    begin(node, a=a, b=b)
    pids = [pid_behind(a), pid_behind(b)]
    assert node.ctl("upgrade").returncode == 0
    with Load(lambda: pid_behind(a)), Load(lambda: pid_behind(b)):
        node.wait(lambda s: all(o["on_demand"]["wakes"]["server"] > 2 for o in s["slots"]), "turns")
    assert [pid_behind(a), pid_behind(b)] == pids
    shown = node.slot("a")
    assert (shown["state"], shown["gpus"], shown["warnings"]) == ("sleeping", [], [])
    assert shown["on_demand"]["held_bytes"] == 2**20
    route = "/%77ake_up" if runtime == "vllm" else "/resume_memory_occupation"
    assert [post(slot["front"], route).status for slot in (a, b)] == [403, 403]
    assert node.stop() == 0 and not any(map(alive, pids))


@pytest.mark.parametrize("admin_key", ["made up", "given", "ignored"])
def test_sglang_sleeps_and_wakes_with_an_admin_key_that_no_client_has(
    node, guest, faults, admin_key
):
    if admin_key == "ignored":
        (faults / "no-admin-variable").touch()
    a = guest("sglang", args=["--api-key", "for-clients"])
    if admin_key == "given":
        a["env"] = a.get("env", {}) | {"SGLANG_ADMIN_API_KEY": "for-the-admin"}
    begin(node, a=a)
    assert node.ctl("wake", "a").returncode == 0
    pid = node.slot("a")["pid"]
    key = psutil.Process(pid).environ()["SGLANG_ADMIN_API_KEY"]
    assert key == "for-the-admin" if admin_key == "given" else len(key) == 32
    sleep(node)
    assert node.ctl("upgrade").returncode == 0
    assert node.ctl("wake", "a").returncode == 0
    shown = node.slot("a")
    assert (shown["pid"], shown["on_demand"]["wakes"]["server"]) == (pid, 1)
    assert key.encode() not in gzip.decompress(node.api("GET", "/v1/bundle").body)
    assert not any(key in path.read_text() for path in node.state_dir.rglob("*.json*"))


def test_a_request_that_came_past_the_front_ends_before_the_sleep(node, guest):
    begin(node, a=(a := guest("sglang")))
    pid, gate = pid_behind(a), node.folder / "gate"
    with ThreadPoolExecutor() as pool:
        request = pool.submit(post, node.slot("a")["ports"]["http"], prompt=str(gate))
        until(gate.with_suffix(".arrived").exists, "the request")
        node.ctl("sleep", "a", "--no-wait")
        node.wait_state("a", "stopping")
        assert node.ask("a", "/calls").json == []
        gate.touch()
        assert request.result().status == 200
    node.wait_state("a", "sleeping")
    assert pid_behind(a) == pid


def test_each_fault_costs_a_cold_start_and_no_request(node, guest, faults):
    begin(node, a=(a := guest(restart="never")))
    pid = pid_behind(a)
    for fault, why in {
        "fail.sleep": "it can't go to sleep: /sleep answered 500",
        "leak": "it can't go to sleep: it still has",
        "fail.wake_up": "it can't wake: /wake_up answered 500",
        "nan": "it failed its probe after a wake",
    }.items():
        (faults / fault).touch()
        sleep(node)
        old, pid = pid, pid_behind(a)
        assert old != pid and node.slot("a")["warnings"][0].startswith(why)
        (faults / fault).unlink()
    assert node.slot("a")["last_failure"] is None
    sleep(node)
    os.kill(pid, signal.SIGKILL)
    assert pid_behind(a) != pid and node.slot("a")["restarts"] == 0


@pytest.mark.parametrize(
    ("runtime", "way", "routes"),
    [
        ("vllm", "server", ["sleep", "wake_up"]),
        ("vllm", "checkpoint", ["prepare", "restore"]),
        ("sglang", "server", ["release_memory_occupation", "resume_memory_occupation"]),
    ],
)
def test_the_daemon_may_die_inside_any_call(node, guest, faults, runtime, way, routes):
    fake_cuda.plug_in(node)
    begin(node, a=(a := guest(runtime, way)))
    pid = pid_behind(a)
    for route in routes:
        (faults / f"hold.{route}").touch()
        node.ctl("sleep", "a", "--no-wait")
        until(lambda: (faults / "held").exists() or node.slot("a")["state"] == "sleeping", route)
        with ThreadPoolExecutor() as pool:
            request = pool.submit(pid_behind, a)
            until((faults / "held").exists, "the call")
            os.kill(daemon := node.daemon_pid, signal.SIGKILL)
            (faults / f"hold.{route}").unlink()
            # A second resume is the end of SGLang 0.5, and no route tells of the first.
            assert (request.result() == pid) == (route != "resume_memory_occupation")
        (faults / "held").unlink()
        assert node.wait_daemon(other_than_pid=daemon)["slots"][0]["restarts"] == 0


def test_the_loss_of_the_gpu_monitor_costs_no_sleeper(node, guest, faults, nvml):
    begin(node, a=(a := guest()))
    pid = pid_behind(a)
    (faults / "hold.sleep").touch()
    node.ctl("sleep", "a", "--no-wait")
    until((faults / "held").exists, "the call")
    nvml.driver(loaded=False)
    os.kill(*nvml.listeners(0), signal.SIGKILL)
    (faults / "hold.sleep").unlink()
    sleep(node)
    assert alive(pid) and pid_behind(a) == pid


def test_the_oldest_sleeper_leaves_a_card_that_runs_short(node, guest, nvml):
    nvml.set(0, memory_bytes=80 * 2**30)
    slots = {name: guest(env={"RELEASE": "0.33"}) for name in "abcd"}
    begin(node, **slots)
    pids = [pid_behind(slot) for slot in slots.values()]
    assert [*map(alive, pids)] == [False, True, True, True]
    assert "as d needed room on its GPU" in node.slot("a")["reason"]
    assert re.findall(r"(\w) sleeps here", node.ctl("gpus").stdout) == ["b", "c"]
    assert [pid_behind(slots[name]) for name in "bcd"] == pids[1:]


def test_sleepers_give_way_to_a_server_that_needs_all_of_the_card(node, guest):
    full = {"env": {"RELEASE": "0.33"}, "args": ["--gpu-memory-utilization", "0.99"]}
    begin(node, a=(a := guest()), b=(b := guest(sleep="stop", restart="never", **full)))
    pid = pid_behind(a)
    assert pid_behind(b) and not alive(pid) and node.slot("b")["last_failure"] is None


def test_a_wake_makes_the_room_that_it_had(node, guest):
    begin(node, a=(a := guest(args=["--gpu-memory-utilization", "1"])), b=(b := guest()))
    pids = [pid_behind(a), pid_behind(b)]
    assert pid_behind(a) == pids[0] and not alive(pids[1])


def test_a_wake_avoids_a_strangers_card_unless_it_has_no_other(node, guest, nvml, stranger):
    node.settings["reserved_gpus"] = [*range(2, 8)]
    begin(node, a=(a := guest(gpus=1)), b=(b := guest(gpus=1, sleep="stop")))
    pid_behind(a)
    [own] = gpu_node.indices(node.slot("a"))
    stranger(1 - own)
    pid_behind(b)
    assert (gpu_node.indices(node.slot("b")), node.slot("a")["state"]) == ([own], "sleeping")

    sleep(node, "b")
    stranger(own)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(pid_behind, b)
        gpu_node.wait_reason(node, "b", f"GPU {own} is in use by pid")
        nvml.run_on(1 - own, None)
        assert request.result() and gpu_node.indices(node.slot("b")) == [1 - own]


def test_a_sleeper_leaves_a_cordoned_card(node, guest):
    begin(node, a=(a := guest()))
    pid = pid_behind(a)
    sleep(node)
    node.ctl("cordon", "0")
    until(lambda: not alive(pid), "the sleeper's end")


@pytest.mark.parametrize(
    ("runtime", "env", "calls", "held"),
    [
        ("vllm", {}, "/checkpoint/prepare /checkpoint/restore", CONTEXT + WEIGHTS),
        (
            "vllm",
            {"RELEASE": "0.33", "VLLM_SERVER_DEV_MODE": "1"},
            "/sleep /wake_up",
            CONTEXT + 2**20,
        ),
        (
            "sglang",
            {},
            "/pause_generation /release_memory_occupation /resume_memory_occupation "
            "/continue_generation",
            CONTEXT + WEIGHTS,
        ),
    ],
)
def test_a_checkpoint_holds_no_kv_cache(node, guest, runtime, env, calls, held):
    cuda = fake_cuda.plug_in(node)
    begin(node, a=(a := guest(runtime, "checkpoint", env=env)))
    pid = pid_behind(a)
    sleep(node)
    assert (cuda / str(pid)).read_text() == fake_cuda.CHECKPOINTED
    assert node.slot("a")["on_demand"]["held_bytes"] == held
    assert pid_behind(a) == pid and node.ask("a", "/calls").json == calls.split()
    assert post(a["front"], "/checkpoint/prepare").status == 403


def test_the_gateway_wakes_a_sleeper_and_opens_no_control_route(node, guest):
    port = node.ports.take()
    node.write({"a": guest(front=None)})
    node.config.write_text(f"{node.config.read_text()}\n[gateway]\nport = {port}\n")
    node.start()
    listening(port, "/v1/models")
    pid = post(port, model="a").json["pid"]
    sleep(node)
    assert post(port, model="a").json["pid"] == pid
    for route in ("/sleep", "/v1/../sleep", "/%73leep", "/v1/completions/../../sleep"):
        assert post(port, route, model="a").status in (400, 403, 404)
    assert node.ask("a", "/calls").json == ["/sleep", "/wake_up"]
