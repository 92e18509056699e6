import json
import os
import signal

from tests.support import server
from tests.support.operator import explain
from tests.support.waiting import alive, until


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_events_arrive_in_order_as_json_and_arguments_stay_text(node):
    seen, odd = node.folder / "a; touch $(x)", node.folder / "stopped-{name}"
    hooks = {"on_event": ["tee", "-a", seen], "post_stop": ["tee", odd]}
    old = node.run({"a": server.slot(hooks=hooks)})["a"]
    os.kill(old["pid"], signal.SIGKILL)
    node.wait_state("a", "ready", other_than_pid=old["pid"])
    until(lambda: len(lines(seen)) == len(node.events("a")), "every event")
    assert [json.loads(line) for line in lines(seen)] == node.events("a")
    (stop,) = until(lambda: lines(node.folder / "stopped-a"), "post_stop")
    assert "SIGKILL" in json.loads(stop)["message"]


def test_post_stop_runs_at_shutdown(node):
    node.run({"a": server.slot(hooks={"post_stop": ["touch", "cleaned"]})})
    assert node.stop() == 0
    assert (node.folder / "cleaned").exists()


def test_a_hook_that_hangs_blocks_nothing_and_is_killed_with_all_it_started(node):
    script = "setsid sleep 600 & echo $! >> pids; trap '' TERM; sleep 600"
    node.run({"a": server.slot(hooks={"post_stop": ["sh", "-c", script], "timeout": "1h"})})
    assert node.ctl("restart", "a").returncode == 0
    (pid,) = until(lambda: lines(node.folder / "pids"), "the hook")
    assert alive(int(pid))
    node.keeper.send_signal(signal.SIGINT)
    node.wait_state("a", "stopped")
    assert node.stop(signal.SIGINT) == 0
    assert not alive(int(pid))


def test_a_failing_hook_is_reported_and_does_not_call_itself(node):
    hooks = {"on_event": ["false"], "post_stop": ["sleep", "600"], "timeout": "500ms"}
    node.run({"a": server.slot(hooks=hooks)})
    node.ctl("stop", "a")

    def reports():
        return [event["message"] for event in node.events("a") if event["kind"] == "hook"]

    until(lambda: len(reports()) == 6, reports)  # starting, ready, stop, stopping, stopped
    assert "hooks.post_stop was killed at hooks.timeout (500ms)" in reports()
    assert sum(report.startswith("hooks.on_event") for report in reports()) == 5
    assert explain(node, "a").count("hooks.on_event") == 1
