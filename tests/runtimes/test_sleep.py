"""What is switched on for a sleep, what is refused, and what it costs in the host."""

import pytest

from trtllmd.common.errors import Severity
from trtllmd.plan.diff import compare
from trtllmd.plan.sleep_cost import sleep_cost

GIB = 2**30


@pytest.fixture
def sleeper(bench):
    """Gives the settings of an on-demand slot whose weights take 8 GiB."""
    for name in ("vllm", "python3"):
        bench.program(name)
    (folder := bench.folder / "m").mkdir()
    (folder / "config.json").write_text("{}")
    with open(folder / "model.safetensors", "wb") as file:
        file.write(b"\xff" * 8)
        file.truncate(8 * GIB)

    def make(runtime, way, **settings):
        usual = {"runtime": runtime, "model": folder, "front": 9000}
        return usual | {"on_demand": {"sleep": way}} | settings

    return make


@pytest.mark.parametrize(
    ("runtime", "way", "settings", "added"),
    [
        ("vllm", "stop", {}, ""),
        ("vllm", "server", {}, "--enable-sleep-mode --gpu-memory-utilization 0.9"),
        (
            "vllm",
            "server",
            {"gpu_memory": "20GiB"},
            "--enable-sleep-mode --gpu-memory-utilization 0.2500",
        ),
        ("vllm", "server", {"args": ["--enable-sleep-mode", "--gpu_memory_utilization=0.5"]}, ""),
        ("vllm", "server", {"gpus": 0}, ""),
        ("vllm", "checkpoint", {}, "--enable-sleep-mode"),
        ("vllm", "checkpoint", {"address": "0.0.0.0"}, ""),
        ("sglang", "server", {}, "--enable-memory-saver --enable-weights-cpu-backup"),
        ("sglang", "checkpoint", {}, "--enable-memory-saver"),
    ],
)
def test_only_what_the_sleep_needs_is_added(bench, sleeper, runtime, way, settings, added):
    spec = bench.spec(**sleeper(runtime, way, **settings))
    own = {name: value for name, value in settings.items() if name != "gpu_memory"}
    plain = bench.spec(**sleeper(runtime, "stop", **own))
    assert [word for word in spec.argv if word not in plain.argv] == added.split()
    is_open = (runtime, way) == ("vllm", "server") and settings.get("gpus") != 0
    assert ("VLLM_SERVER_DEV_MODE" in spec.env) == is_open
    is_closed = runtime == "vllm" and "--enable-sleep-mode" in spec.argv
    assert ("development" in spec.sleep.closed) == is_closed
    assert spec.probes.inference and not spec.probes.signs_of_sleep


@pytest.mark.parametrize(
    ("runtime", "settings", "key", "text"),
    [
        ("vllm", {"address": "0.0.0.0"}, "address", "set front.address"),
        ("sglang", {"address": "::"}, "address", "set front.address"),
        ("vllm", {"env": {"VLLM_SERVER_DEV_MODE": 0}}, "env.VLLM_SERVER_DEV_MODE", "no route"),
        ("vllm", {"args": ["--no-enable-sleep-mode"]}, "args", "Remove the flag"),
        ("trtllm-serve", {}, "on_demand.sleep", 'Use "checkpoint"'),
    ],
)
def test_a_sleep_that_is_unsafe_or_cannot_work_is_refused(
    bench, sleeper, runtime, settings, key, text
):
    problem = bench.refusal(**sleeper(runtime, "server", **settings))
    assert problem.key.endswith(key) and text in problem.message


def test_another_way_to_sleep_restarts_only_a_server_whose_flags_change(bench, sleeper):
    def change(runtime):
        ways = (bench.blueprint(**sleeper(runtime, way)) for way in ("stop", "checkpoint"))
        return (found := compare(*ways)).kind, found.keys

    assert change("vllm") == ("restarted", ("on_demand.sleep",))
    assert change("trtllm-serve") == ("updated", ("on_demand.sleep",))


@pytest.mark.parametrize(
    ("runtime", "way", "settings", "cost", "limit"),
    [
        ("vllm", "server", {"gpus": 2}, "about 8 GiB", None),
        ("vllm", "server", {"args": ["-dp", "4"]}, "about 32 GiB", "the host's memory (32 GiB)"),
        ("sglang", "checkpoint", {"memory_max": "10GiB"}, "about 10 GiB", "memory_max (10 GiB)"),
        ("trtllm-serve", "checkpoint", {}, "up to 80 GiB", "the host's memory"),
        ("trtllm-serve", "checkpoint", {"gpu_memory": "20GiB"}, "up to 20 GiB", None),
    ],
)
def test_the_cost_in_the_host_is_told(bench, sleeper, runtime, way, settings, cost, limit):
    blueprint = bench.blueprint(**sleeper(runtime, way, **settings))
    told = sleep_cost(blueprint, bench.context().inventory, host=32 * GIB)
    assert cost in told.message and (limit or "") in told.message
    assert told.severity is (Severity.WARNING if limit else Severity.NOTE)


@pytest.fixture
def guarded(sleeper):
    def make(runtime, **settings):
        usual = {key: one for key, one in sleeper(runtime, "").items() if key != "on_demand"}
        return usual | {"standby": True} | settings

    return make


@pytest.mark.parametrize(
    ("env", "added"),
    [({}, ""), ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, " --gpu-memory-utilization 0.9")],
)
def test_a_standby_costs_vllm_no_share_of_its_card_unless_it_takes_adapters(
    bench, guarded, env, added
):
    spec, plain = (bench.spec(**guarded("vllm", env=env, standby=one)) for one in (True, False))
    words = [word for word in spec.argv if word not in plain.argv]
    assert " ".join(words) == f"--enable-sleep-mode{added}" and not spec.sleep.by_driver


@pytest.mark.parametrize(
    ("runtime", "settings", "text"),
    [
        ("vllm", {"address": "0.0.0.0"}, "set front.address"),
        ("vllm", {"gpus": 0}, "Use replicas"),
        ("vllm", {"ports": {"http": 8000}}, "ports of its own"),
        ("vllm", {"front": {"port": 9000, "hold": "5s"}}, "Raise front.hold"),
        ("vllm", {"restart": "never"}, "no standby may take over"),
        ("trtllm-serve", {"gpus": 2}, "Only vllm and sglang"),
    ],
)
def test_a_standby_that_cannot_work_is_refused(bench, guarded, runtime, settings, text):
    assert text in bench.refusal(**guarded(runtime, **settings)).message


def test_a_standby_restarts_only_a_server_whose_flags_change(bench, guarded):
    def change(runtime):
        found = compare(*(bench.blueprint(**guarded(runtime, standby=on)) for on in (False, True)))
        return found.kind, found.keys

    assert change("vllm") == ("restarted", ("standby",))
    assert change("trtllm-serve") == ("updated", ("standby",))


@pytest.mark.parametrize(
    ("runtime", "host", "cost", "severity"),
    [
        ("vllm", 32, "about 8 GiB", Severity.NOTE),
        ("vllm", 12, "may get no standby", Severity.WARNING),
        ("vllm", 8, "would get no standby", Severity.ERROR),
        ("trtllm-serve", 32, "up to 80 GiB", Severity.WARNING),
    ],
)
def test_the_cost_of_a_standby_is_told(bench, guarded, runtime, host, cost, severity):
    told = sleep_cost(bench.blueprint(**guarded(runtime)), bench.context().inventory, host * GIB)
    assert (told.key, told.severity) == ("standby", severity) and cost in told.message
