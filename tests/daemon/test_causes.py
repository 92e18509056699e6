"""Restart by cause."""

from tests.support import server
from tests.support.operator import let_probe, next_failure

BAD_ENGINE = "Failed to deserialize cuda engine"


def dying(*lines, **settings):
    return server.slot(*(f"--say={line}" for line in lines), "--exit=1", **settings)


def test_the_cause_decides_how_often_a_load_is_tried(node):
    slots = {
        "hopeless": dying("PMIX ERROR: UNREACHABLE", BAD_ENGINE, "Address already in use"),
        "too-big": dying("CUDA out of memory"),
        "ecc": dying("uncorrectable ECC error"),
        "unknown": dying("KeyError: 'vocab'", "bye"),
    }
    node.start(slots, defaults={"restart": {"max_failures": 3}})
    failed = {name: node.wait_state(name, "failed") for name in slots}
    assert {name: (s["last_failure"]["id"], s["launch"]) for name, s in failed.items()} == {
        "hopeless": ("engine-version", 1),
        "too-big": ("gpu-memory", 1),
        "ecc": ("gpu-ecc", 2),
        "unknown": ("unknown", 3),
    }
    assert failed["hopeless"]["last_failure"]["evidence"] == [BAD_ENGINE]
    assert failed["unknown"]["reason"] == "KeyError: 'vocab'"
    assert "KeyError: 'vocab'" in failed["unknown"]["last_failure"]["evidence"]


def test_a_site_adds_and_changes_signatures_and_a_reload_reads_them(node):
    file = node.folder / "signatures.toml"
    file.write_text('[engine-version]\nadvice = "Ask the build team."\n')
    slots = {"a": dying(BAD_ENGINE), "b": dying("licence 12 has expired", autostart=False)}
    node.start(slots, node={"signatures": [file.name]})
    assert node.wait_state("a", "failed")["last_failure"]["advice"] == "Ask the build team."

    file.write_text('[licence]\nmatch = "licence * has expired"\ncause = "no licence"\n')
    refused = node.ctl("reload")
    assert refused.returncode == 2 and "signatures.toml:1: licence.advice" in refused.stderr
    file.write_text(file.read_text() + 'advice = "Renew it."\nretry = "never"\n')
    assert node.ctl("reload").returncode == 0
    started = node.ctl("start", "b")
    assert started.returncode == 1 and "b: failed\n  no licence" in started.stdout


def test_a_line_that_the_server_outlived_is_not_blamed(node):
    probed = {"inference": server.INFERENCE}
    slots = node.run(
        {
            "loaded": server.slot(f"--say={BAD_ENGINE}", health=probed),
            "served": server.slot(),
            "inferred": server.slot(health=probed),
        }
    )
    for name in ("served", "inferred"):
        node.ask(name, "/control/print", line="CUDA out of memory")
    for name, slot in slots.items():
        let_probe(node, slot, "/health" if name == "served" else "/infer", 5)
        node.ask(slot, "/control/exit", code=3, line="goodbye")
        failure = next_failure(node, name)
        assert (failure["id"], failure["exit_code"]) == ("unknown", 3)
        assert failure["evidence"] == ["goodbye"]


def test_an_old_line_is_not_blamed_for_a_death_that_no_daemon_saw(node):
    slot = node.run({"a": server.slot("--say=CUDA out of memory")})["a"]
    node.ask(slot, "/control/flood", lines=1000)
    node.kill_both()
    node.ask(slot, "/control/exit", code=3, line="goodbye")
    node.start()
    failure = next_failure(node, "a")
    assert (failure["id"], failure["evidence"][-1]) == ("unknown", "goodbye")


def test_a_line_of_an_earlier_launch_is_not_blamed(node):
    flag = node.folder / "broken"
    script = f"if rm {flag}; then echo {BAD_ENGINE}; fi; exit 1"
    flag.touch()
    node.start({"a": {"runtime": "command", "command": ["sh", "-c", script], "restart": "never"}})
    assert next_failure(node, "a")["id"] == "engine-version"
    node.ctl("start", "a")
    assert next_failure(node, "a", after=1)["id"] == "unknown"


def test_a_last_line_names_the_cause_but_can_not_keep_a_serving_slot_down(node):
    old = node.run({"a": server.slot()})["a"]
    node.ask(old, "/control/exit", code=1, line=BAD_ENGINE)
    assert next_failure(node, "a")["id"] == "engine-version"
    node.wait_state("a", "ready", other_than_pid=old["pid"])


def test_a_cause_is_found_behind_a_flood_of_binary_output(node):
    node.start({"a": server.slot("--binary", "--flood=200000", f"--say={BAD_ENGINE}", "--exit=1")})
    assert node.wait_state("a", "failed")["last_failure"]["evidence"] == [BAD_ENGINE]
    assert node.status()["daemon"]["respawns"] == 0


def test_a_load_that_never_ends_keeps_its_evidence(node):
    node.start({"a": server.slot("--load=3600", start_timeout="1s", restart="never")})
    failure = node.wait_state("a", "failed")["last_failure"]
    assert (failure["id"], failure["phase"], failure["signal"]) == ("start-timeout", "load", None)
    assert any(line.startswith("pid ") and "CPU" in line for line in failure["evidence"])
