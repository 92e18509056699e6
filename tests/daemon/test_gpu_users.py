"""Who is on the cards: strangers, strays, sharers, and pids that mean nothing here."""

import os
import signal

import pytest

from tests.support import gpu_node, server
from tests.support.gpu_node import cards, cuda_slot, indices, said, wait_card, wait_reason
from tests.support.programs import program
from tests.support.waiting import until

nvml, stranger = gpu_node.nvml, gpu_node.stranger
NO_SUCH_PID = 2**22 + 1
OUT_OF_MEMORY = ("--say=torch.OutOfMemoryError: CUDA out of memory.", "--exit=1")


def test_a_slot_waits_for_a_stranger_and_names_it(node, nvml, stranger):
    other = stranger(1)
    node.start({"a": server.slot(gpus=[0, 1]), "b": server.slot(gpus=[2])})
    slot = wait_reason(node, "a", f"GPU 1 is in use by pid {other.pid} (sleep, 3 GiB)")
    assert (slot["pid"], slot["launch"]) == (None, 0)
    assert f"also used by pid {other.pid} (sleep, 3 GiB)" in said(node, "gpus")
    node.wait_state("b", "ready")
    nvml.run_on(1, None)
    assert node.wait_state("a", "ready")["last_failure"] is None
    assert other.poll() is None


def test_a_count_takes_free_cards_in_place_of_a_strangers(node, nvml, stranger):
    stranger(1)
    a = node.run({"a": server.slot(gpus=2)})["a"]
    assert indices(a) == [2, 3]
    stranger(2)
    os.kill(a["pid"], signal.SIGKILL)
    again = node.wait_state("a", "ready", other_than_pid=a["pid"])
    assert (indices(again), again["ports"]) == ([4, 5], a["ports"])


def test_a_count_waits_for_a_stranger_until_a_card_is_free_that_no_slot_needs(node, nvml, stranger):
    other, _ = stranger(0), stranger(3)
    asleep = {"front": node.ports.take(), "on_demand": {"idle": "1h"}}
    slots = {"a": server.slot(gpus=1), "pinned": server.slot(gpus=[1], **asleep)}
    slots["awake"] = server.slot(gpus=1, **asleep | {"front": node.ports.take()})
    slots["a"]["autostart"] = False
    node.start(slots, node={"reserved_gpus": [4, 5, 6, 7], "haproxy": program("haproxy")})
    for verb, name in (("wake", "pinned"), ("wake", "awake"), ("sleep", "pinned")):
        assert node.ctl(verb, name).returncode == 0
    node.ctl("start", "a", "--no-wait")
    wait_reason(node, "a", f"pid {other.pid}")
    nvml.run_on(3, None)
    assert indices(node.wait_state("a", "ready")) == [3]
    assert (node.slot("awake")["state"], node.slot("awake")["launch"]) == ("ready", 1)


@pytest.mark.parametrize("why", ["drain", "edit"])
def test_a_second_copy_starts_on_a_free_card_and_not_on_a_strangers(node, nvml, stranger, why):
    slot = server.slot(gpus=1, front=node.ports.take())
    node.run({"a": slot}, node={"haproxy": program("haproxy")})
    stranger(1)
    wait_card(node, 1, lambda card: card["strangers"], "a stranger")
    edited = {"a": slot | {"env": {"V": "2"}}}
    done = node.ctl("cordon", "0", "--drain") if why == "drain" else node.reload(edited)
    assert (done.returncode, indices(node.slot("a"))) == (0, [2])
    assert not [event for event in node.events("a") if "in use by" in event["message"]]


@pytest.mark.parametrize("command", [["restart", "a"], ["rollout", "a", "--force"]])
def test_a_restart_beside_a_stranger_moves_the_slot_or_stops_nothing(node, nvml, stranger, command):
    node.run({"a": server.slot(gpus=1)}, node={"reserved_gpus": [2, 3, 4, 5, 6, 7]})
    pid, other, _ = node.slot("a")["pid"], stranger(0), stranger(1)
    wait_card(node, 1, lambda card: card["strangers"], "a stranger")
    refused = node.ctl(*command, check=False)
    assert refused.returncode and f"in use by pid {other.pid}" in " ".join(refused.stderr.split())
    assert (node.slot("a")["state"], node.slot("a")["pid"]) == ("ready", pid)
    nvml.run_on(1, None)
    assert (node.ctl(*command).returncode, indices(node.slot("a"))) == (0, [1])


def test_a_known_stranger_is_waited_for_even_while_nvml_hangs(node, nvml, stranger):
    other = stranger(0)
    node.start({"a": server.slot(gpus=[0]), "b": server.slot(gpus=[1], autostart=False)})
    wait_reason(node, "a", f"pid {other.pid}")
    nvml.hang()
    node.wait(lambda status: status["daemon"]["warnings"], "a warning")
    assert node.ctl("start", "b").returncode == 0
    node.ctl("restart", "a", "--no-wait")
    assert wait_reason(node, "a", f"pid {other.pid}")["launch"] == 0
    other.kill()
    node.wait_state("a", "ready")


def test_gpus_shows_owner_memory_utilisation_temperature_and_health(node, nvml):
    slot = node.run({"a": cuda_slot(nvml, gpus=[3])}, node={"reserved_gpus": [7]})["a"]
    nvml.run_on(3, slot["pid"], memory=20 << 30)
    nvml.set(3, utilization=97, temperature=71)
    wait_card(node, 3, lambda card: card["temperature"] == 71, "the temperature")
    rows = [" ".join(line.split()) for line in node.ctl("gpus").stdout.splitlines()]
    assert rows[4] == "3 ok A100 80GB PCIe 20.0/80.0 GiB 97% 71C a"
    assert rows[8].endswith("(reserved)")
    assert len(rows) == 9


def test_a_stranger_that_joins_a_serving_slot_is_shown_and_stops_nothing(node, nvml, stranger):
    pid = node.run({"a": server.slot(gpus=[0])})["a"]["pid"]
    other = stranger(0)
    card = wait_card(node, 0, lambda card: card["strangers"], "a stranger")
    assert card["strangers"] == [f"pid {other.pid} (sleep, 3 GiB)"]
    assert (node.slot("a")["state"], node.slot("a")["pid"]) == ("ready", pid)


def test_a_group_that_uses_a_gpu_outside_its_slot_is_warned_of(node, nvml):
    gate = node.gate()
    node.start(
        {
            "a": cuda_slot(nvml, f"--gate={gate}", gpus=[0]),
            "b": server.slot(gpus=[5], autostart=False),
        }
    )
    gate.wait_for_arrival()
    pid = node.wait_slot("a", lambda slot: slot["pid"])["pid"]
    nvml.run_on(5, pid)
    gate.open()
    [warning] = node.wait_slot("a", lambda slot: slot["warnings"], "a warning")["warnings"]
    assert f"using {nvml.uuids[5]}, which is not in its slot" in warning
    node.ctl("start", "b", "--no-wait")
    wait_reason(node, "b", "of slot a")
    assert node.wait_state("a", "ready")["pid"] == pid


def test_pids_of_another_namespace_are_not_taken_for_ours(node, nvml):
    slots = node.run({"a": server.slot(gpus=[0]), "b": server.slot(gpus=[1])})
    nvml.run_on(0, NO_SUCH_PID)  # as the host knows a's server
    nvml.run_on(1, slots["a"]["pid"])  # as it knows b's: by chance the number that a has here
    wait_card(node, 1, lambda card: card["memory_used"], "the memory")
    assert [card["strangers"] for card in cards(node)[:2]] == [[], []]
    assert [slot["warnings"] for slot in node.by_name().values()] == [[], []]

    node.ctl("restart", "b", "--no-wait")
    wait_reason(node, "b", f"pid {slots['a']['pid']} (not in our pid namespace, 1 GiB)")
    assert cards(node)[1]["strangers"]
    nvml.run_on(1, None)
    assert node.wait_ready()["a"]["pid"] == slots["a"]["pid"]


def test_memory_that_no_listed_process_holds_makes_a_slot_wait(node, nvml):
    nvml.set(0, memory_used=40 << 30)
    nvml.set(1, memory_used=300 << 20)
    node.start({"a": server.slot(gpus=[0]), "b": server.slot(gpus=[1])})
    wait_reason(node, "a", "GPU 0 has 40 GiB in use by a process we can't see")
    node.wait_state("b", "ready")
    nvml.set(0, memory_used=0)
    node.wait_ready()


def test_memory_that_lingers_on_a_card_that_is_a_numa_node_holds_up_nothing(node, nvml):
    nvml.set(0, memory_used=40 << 30, memory_node=1)
    assert node.run({"a": server.slot(gpus=[0])})["a"]["state"] == "ready"


@pytest.mark.parametrize("visible", [True, False], ids=["host", "container"])
def test_slots_that_share_a_gpu_wait_for_strangers_but_not_for_each_other(
    node, nvml, stranger, visible
):
    slot = cuda_slot(nvml, gpus=[0], share_gpus=True)
    first = node.run({"a": slot, "b": {**slot, "autostart": False}})["a"]
    nvml.run_on(0, first["pid"] if visible else NO_SUCH_PID, memory=30 << 30)
    assert node.ctl("start", "b").returncode == 0
    assert (cards(node)[0]["slots"], cards(node)[0]["strangers"]) == (["a", "b"], [])
    other = stranger(0)
    node.ctl("stop", "b")
    node.ctl("start", "b", "--no-wait")
    wait_reason(node, "b", f"pid {other.pid}")
    assert node.slot("a")["pid"] == first["pid"]


def test_a_model_that_is_too_big_for_an_empty_card_is_loaded_once(node, nvml):
    gate = node.gate()
    node.start({"a": cuda_slot(nvml, f"--gate={gate}", *OUT_OF_MEMORY, gpus=[0])})
    gate.wait_for_arrival()
    nvml.run_on(0, node.wait_slot("a", lambda slot: slot["pid"])["pid"], memory=79 << 30)
    wait_card(node, 0, lambda card: card["memory_used"], "the memory")
    gate.open()
    # NVML lists a process for a moment after its end.
    node.wait_slot("a", lambda slot: slot["state"] != "starting", "the end")
    nvml.run_on(0, None)
    slot = node.wait_state("a", "failed")
    assert (slot["last_failure"]["id"], slot["launch"]) == ("gpu-memory", 1)


@pytest.mark.parametrize("leaves", ["before the failure", "later"])
def test_running_out_of_memory_at_load_is_retried_if_a_holder_was_there(
    node, nvml, stranger, leaves
):
    gate, crowded = node.gate(), node.folder / "crowded"
    crowded.touch()
    flags = (f"--gate={gate}", *OUT_OF_MEMORY, f"--exit-if={crowded}")
    node.start({"a": server.slot(*flags, gpus=[0], restart={"backoff": "1h", "backoff_max": "1h"})})
    gate.wait_for_arrival()
    other = stranger(0)
    wait_card(node, 0, lambda card: card["strangers"], "a stranger")
    if leaves == "later":
        gate.open()
        wait_reason(node, "a", f"pid {other.pid}")
        crowded.unlink()
        nvml.run_on(0, None)
        assert node.wait_state("a", "ready")["launch"] == 2
    else:
        nvml.run_on(0, None)
        until(lambda: not cards(node)[0]["strangers"], "the stranger to leave")
        gate.open()
        assert node.wait_state("a", "backoff")["last_failure"]["id"] == "gpu-memory"


def test_a_slot_over_its_size_is_named_and_blamed_when_its_neighbour_fails(node, nvml):
    slots = node.run({name: cuda_slot(nvml, gpu_memory="20GiB") for name in "ab"})
    nvml.run_on(0, slots["a"]["pid"], memory=45 << 30)
    assert "a declares 20.0 GiB, and uses 45.0" in node.ctl("gpus").stdout
    assert node.slot("a")["gpu_memory"] == {"declared": 20 << 30, "used": 45 << 30}
    assert node.slot("b")["gpu_memory"] == {"declared": 20 << 30, "used": None}
    assert [len(node.slot(name)["warnings"]) for name in "ab"] == [1, 0]
    assert 'trtllmd_slot_gpu_memory_used_bytes{slot="a"}' in node.api("GET", "/metrics").text
    os.kill(slots["b"]["pid"], signal.SIGKILL)
    failure = node.wait_slot("b", lambda slot: slot["last_failure"])["last_failure"]
    assert "while a uses 45 GiB of GPU 0, which is over its gpu_memory" in failure["cause"]
