"""trtllmctl logs."""

import json
import os
import re
import signal

from tests.support import server
from tests.support.operator import watching
from tests.support.waiting import until


def test_follow_loses_and_repeats_nothing_across_rotation_respawn_upgrade_and_restart(node):
    small_parts = {"log_max_size": "64KiB", "log_keep": 100}
    slot = node.run({"a": server.slot("--tick=0.01")}, node=small_parts)["a"]
    with watching(node, "logs", "a", "-f", "-n", 100000) as screen:
        screen.expect("line 1\n")
        node.ask(slot, "/control/flood", lines=3000)
        screen.expect("flood 000003000")
        daemon = node.daemon_pid
        os.kill(daemon, signal.SIGKILL)
        node.wait_daemon(other_than_pid=daemon)
        node.ask(slot, "/control/print", line="respawned")
        screen.expect("respawned")
        assert node.ctl("upgrade").returncode == 0
        node.ctl("restart", "a")
        node.ctl("stop", "a")
        written = node.log("a")
        until(lambda: len(screen.text) > len(written), "the whole log")
        assert screen.interrupt() == 130
    earlier, later = screen.text.split("--- launch 2 ---\n")
    assert earlier + later == written and later.startswith("rank 0 loads\n")
    assert len(list((node.log_dir / "a").glob("000001-*.log"))) > 4


def test_follow_begins_with_a_whole_line_and_before_the_first_launch(node):
    gate = node.gate()
    script = f"echo one; printf 'half a '; until [ -e {gate} ]; do sleep .02; done; echo line"
    command = ["sh", "-c", f"{script}; exec sleep 3600"]
    node.run({"a": {"runtime": "command", "command": command, "autostart": False}})
    with watching(node, "logs", "a", "-f") as early:
        node.ctl("start", "a")
        until(lambda: node.log("a").endswith("half a "), "the unfinished line")
        assert node.ctl("logs", "a", "-n", 1).stdout == "half a \n"
        with watching(node, "logs", "a", "-f", "--json") as late:
            late.expect("one")
            gate.open()
            late.expect("line")
            early.expect("line")
    assert early.text == "one\nhalf a line\n"
    assert json.loads(late.text.splitlines()[1]) == {
        "launch": 1,
        "rank": None,
        "text": "half a line",
    }


def test_rank_and_previous(node, mpi):
    old = node.run({"a": server.slot("--version=old", "--say=  indented", ranks=2)})["a"]
    until(lambda: node.log("a").count("indented") == 2, "both ranks' output")
    node.reload({"a": server.slot("--version=new", ranks=2)})
    until(lambda: node.log("a").count("loads") == 4 and "new" in node.log("a"), "the new output")

    def logs(*flags):
        return node.ctl("logs", "a", *flags).stdout.splitlines()

    listens = f"listens on port {old['ports']['http']}"
    assert sorted(logs()) == ["[0] rank 0 loads", f"[0] version new {listens}", "[1] rank 1 loads"]
    assert logs("--rank", 0, "-n", 1) == [f"version new {listens}"]
    assert logs("--rank", 1, "--previous") == ["rank 1 loads", "  indented"]
    assert f"[0] version old {listens}" in logs("--previous")


def test_control_characters_reach_a_terminal_escaped(node):
    node.start({"a": server.slot("--binary", "--exit=1", restart="never")})
    node.wait_state("a", "failed")
    for command in ("logs", "explain"):
        with watching(node, command, "a", terminal=True) as screen:
            assert screen.finish() == 0
            assert "\\x1b[2J\\x1b]0;title\\x07 after the escapes" in screen.text
            assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", screen.text.replace("\r\n", ""))
