"""trtllmctl against the real daemon."""

import json
import os
import signal
import subprocess

from tests.support import nobody, server
from tests.support.operator import watching
from tests.support.waiting import alive


def code(node, *args):
    """The exit code, which must be the same with --json."""
    text, as_json = node.ctl(*args), node.ctl(*args, "--json")
    assert text.returncode == as_json.returncode and "Traceback" not in text.stderr
    assert isinstance(json.loads(as_json.stdout), dict) and as_json.stderr == ""
    return text.returncode


def test_start_stop_and_restart_return_once_it_is_so(node):
    old = node.run({"m": server.slot(replicas=2), "other": server.slot()})

    assert node.ctl("restart", "m-2").stdout == "m-2: ready\n"
    now = node.by_name()
    assert [name for name in old if now[name]["pid"] != old[name]["pid"]] == ["m-2"]
    assert node.ask("m-2", "/health").status == 200

    assert node.ctl("stop", "m").stdout == "m-1: stopped\nm-2: stopped\n"
    assert not alive(now["m-1"]["pid"]) and not alive(now["m-2"]["pid"])
    assert code(node, "status") == code(node, "wait", "--all") == 0
    assert code(node, "wait", "m-1") == 1

    assert code(node, "start", "--all") == 0
    now = node.by_name()
    assert {slot["state"] for slot in now.values()} == {"ready"}
    assert now["other"]["pid"] == old["other"]["pid"]
    shown = json.loads(node.ctl("status", "m", "--json").stdout)
    assert [slot["name"] for slot in shown["slots"]] == ["m-1", "m-2"]


def test_each_exit_code_of_a_daemon_that_answers(node):
    slots = {"bad": server.slot("--exit=1", restart="never"), "slow": server.slot("--load=3600")}
    node.start({**slots, "m": server.slot(replicas=2, autostart=False)})
    node.wait_state("bad", "failed")
    expected = {
        "explain bad": 0,
        "start bad": 1,
        "wait slow --timeout 10ms": 1,
        "logs slow --previous": 1,
        "explain m": 0,
        "requests nobody": 4,
        "status": 3,
        "status slow": 3,
        "restart slwo": 4,
        "logs nothing": 4,
        "events nothing": 4,
        "bundle nothing": 4,
        "cordon 99": 4,
    }
    assert {line: code(node, *line.split()) for line in expected} == expected
    assert "Did you mean slow?" in node.ctl("status", "slwo").stderr
    node.config.write_text("[slots.a]\ngpu = 1\n")
    assert code(node, "reload") == 2


def test_an_unreachable_daemon_is_forbidden_stale_or_missing(node):
    def refusal(*prefix):
        ran = subprocess.run([*prefix, *node.ctl_argv("status")], capture_output=True, text=True)
        assert ran.returncode == 5
        return ran.stderr

    node.run({"a": server.slot(autostart=False)})
    node.socket.chmod(0o660 if nobody.prefix() else 0)
    assert "forbidden" in refusal(*nobody.prefix())
    node.socket.chmod(0o660)
    node.kill_both()
    assert "stale" in refusal()
    node.start()
    node.stop()
    assert "missing" in refusal()
    assert code(node, "status") == 5


def test_a_terminal_shows_progress_and_ctrl_c_ends_only_the_waiting(node):
    gate = node.gate()
    node.run({"a": server.slot(f"--gate={gate}", autostart=False)})
    with watching(node, "start", "a", terminal=True) as screen:
        screen.expect("a starting: it is loading (")
        assert screen.interrupt() == 130 and "the daemon carries on" in screen.text
    with watching(node, "wait", "a", terminal=True) as screen:
        screen.expect("so far)")
        gate.open()
        assert screen.finish() == 0 and screen.text.endswith("\x1b[Ka: ready\r\n")


def test_watch_is_live_and_outlasts_a_respawn(node):
    node.run({"a": server.slot()})
    with (
        watching(node, "status", "--watch", terminal=True) as terminal,
        watching(node, "status", "--watch") as pipe,
    ):
        terminal.expect("\x1b[32mready")
        pipe.expect("a     ready")
        daemon = node.daemon_pid
        os.kill(daemon, signal.SIGKILL)
        node.wait_daemon(other_than_pid=daemon)
        node.ctl("stop", "a")
        for screen in (terminal, pipe):
            screen.expect("an operator stopped it")
            assert screen.interrupt() == 130
        assert "\x1b" not in pipe.text
        assert terminal.text.rindex("\x1b[?25h") > terminal.text.rindex("\x1b[?25l")  # the cursor
