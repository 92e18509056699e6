import fcntl
import json
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from pathlib import Path

import pytest

from tests.support import nobody
from tests.support.canned import TRTLLMCTL, event, failure, serving, slot, status
from trtllmd.ctl.arguments import COMMANDS
from trtllmd.ctl.client import Client
from trtllmd.ctl.errors import CommandError
from trtllmd.ctl.main import main

OK = {"ok": True, "results": [], "message": "", "dry_run": False, "error": None}
OK |= {"changes": [], "node": [], "notes": []}
LINE = {"launch": 1, "rank": 0, "text": "hello"}


@pytest.fixture
def daemon(tmp_path_factory, monkeypatch):
    with serving(tmp_path_factory.mktemp("ctl") / "s") as canned:
        monkeypatch.setenv("TRTLLMD_SOCKET", canned.path)
        yield canned


@pytest.fixture
def ctl(daemon, capsys):
    return lambda *argv: (main(list(map(str, argv))), *capsys.readouterr())


@pytest.mark.parametrize(
    ("line", "path", "body"),
    [
        ("start a b", "start", {"slots": ["a", "b"], "all": False, "wait": True}),
        ("stop a --no-wait b", "stop", {"slots": ["a", "b"], "all": False, "wait": False}),
        ("restart --all", "restart", {"slots": [], "all": True, "wait": True}),
        ("wait a --timeout 2m", "wait", {"slots": ["a"], "all": False, "timeout": 120}),
        ("reload --dry-run", "reload", {"dry_run": True, "wait": True}),
        ("reload --no-wait", "reload", {"dry_run": False, "wait": False}),
        ("rollout m", "rollout", {"name": "m"}),
        ("cordon 3 --drain --reason é", "cordon", {"gpu": "3", "drain": True, "reason": "é"}),
        ("uncordon 3", "uncordon", {"gpu": "3"}),
    ],
)
def test_a_change_is_posted_and_its_result_is_the_exit_code(daemon, ctl, line, path, body):
    for answer, code in ((OK, 0), (OK | {"ok": False}, 1)):
        daemon.answers[f"/v1/{path}"] = answer
        assert ctl(*line.split())[0] == code
        as_json = ctl(*line.split(), "--json")
        assert (as_json[0], json.loads(as_json[1])) == (code, answer)
    assert daemon.requests == [(f"/v1/{path}", body)] * 4


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("status a b&c", "/v1/status?slot=a&slot=b%26c"),
        ("explain a/b?", "/v1/slots/a%2Fb%3F/explain"),
        ("logs a -n 0 --rank 0 --previous", "/v1/slots/a/logs?lines=0&rank=0&previous=1"),
        ("events a -n 5", "/v1/events?slot=a&limit=5"),
        ("endpoints m", "/v1/endpoints?slot=m"),
    ],
)
def test_a_query_carries_names_as_text_and_an_unknown_one_exits_4(daemon, ctl, line, path):
    assert ctl(*line.split()) == (4, "", "trtllmctl: there is no such slot\n")
    assert daemon.requests == [(path, None)]


@pytest.mark.parametrize(("state", "code"), [("ready", 0), ("stopped", 0), ("backoff", 3)])
def test_status_exits_3_only_if_a_wanted_slot_is_not_ready(daemon, ctl, state, code):
    daemon.answers["/v1/status"] = status(slot(), slot("b", state, reason="why"))
    assert ctl("status")[0] == ctl("status", "--json")[0] == code


def test_common_flags_go_before_or_after_the_command(daemon, ctl, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTLLMD_SOCKET", str(tmp_path / "elsewhere"))
    daemon.answers["/v1/status"] = status()
    for argv in (("-s", daemon.path, "--json", "status"), ("status", "--json", "-s", daemon.path)):
        assert json.loads(ctl(*argv)[1]) == status()


@pytest.mark.parametrize(("http", "code"), [(400, 2), (403, 5), (404, 4), (409, 1), (500, 1)])
def test_a_refusal_has_the_same_exit_code_as_text_and_as_json(daemon, ctl, http, code):
    daemon.answers["/v1/reload"] = (http, {"error": "no", "problems": ["a.toml:1: \x1b"]})
    assert ctl("reload") == (code, "", "a.toml:1: \\x1b\ntrtllmctl: no\n")
    exit_code, out, err = ctl("--json", "reload")
    assert (exit_code, json.loads(out)["problems"], err) == (code, ["a.toml:1: \x1b"], "")


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ([], "name a command"),
        (["stats"], "Did you mean status?"),
        (["check"], "Did you mean `trtllmd check`?"),
        (["reload", "-c", "new.toml"], "it takes no config"),
        (["stop"], "either slot names or --all"),
        (["stop", "a", "--all"], "either slot names or --all"),
        (["stop", ""], "the name is empty"),
        (["wait", "a", "--timeout", "soon"], "--timeout"),
        (["logs", "a", "-n", "-1"], "a whole number"),
        (["gpus", "--bogus"], "--bogus"),
    ],
)
def test_bad_usage_exits_2_and_sends_nothing(daemon, ctl, argv, said):
    code, _, err = ctl(*argv)
    assert (code, daemon.requests) == (2, []) and said in err
    assert said in json.loads(ctl("--json", *argv)[1])["error"]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_and_a_place_in_the_manual(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"example:\n  trtllmctl {name}" in capsys.readouterr().out
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    flags = [one.names[0] for one in COMMANDS[name].arguments if one.names[0].startswith("-")]
    row = next(line for line in manual.splitlines() if line.startswith(f"| `{name}"))
    assert [flag for flag in flags if flag not in row] == []


def test_a_failed_start_shows_cause_evidence_and_advice(daemon, ctl):
    result = {"name": "a", "ok": False, "state": "failed", "reason": "no", "failure": failure()}
    daemon.answers["/v1/start"] = {"ok": False, "results": [result]}
    assert ctl("start", "a")[1].splitlines() == [
        "a: failed",
        "  no",
        "  Cause: the GPU ran out of memory",
        "  | [rank 2] CUDA out of memory",
        "  Advice: Use more GPUs.",
        "  More: trtllmctl explain a",
    ]


def test_a_slot_that_went_with_its_failed_change_is_traced_by_its_log(daemon, ctl):
    result = {"name": "a", "ok": False, "state": "failed", "reason": "no", "failure": None}
    daemon.answers["/v1/start"] = {"ok": False, "results": [result | {"log": "/log/a/current.log"}]}
    assert ctl("start", "a")[1].splitlines()[-1] == "  More: /log/a/current.log"


def test_a_dry_run_lists_what_would_change(daemon, ctl):
    changes = [
        {"slot": "a", "kind": "restarted", "keys": ["args", "env.X"], "effect": None},
        {"slot": "b", "kind": "untouched", "keys": [], "effect": None},
    ]
    daemon.answers["/v1/reload"] = OK | {"dry_run": True, "changes": changes}
    assert ctl("reload", "--dry-run")[1].splitlines() == [
        "a: to restart (args, env.X)",
        "untouched: b",
        "This was a dry run: nothing was applied.",
    ]


def test_upgrade_waits_for_another_daemon(daemon, ctl):
    statuses = iter([status(pid=1), (503, {"error": "stopping"}), status(pid=2, version="2.0")])
    daemon.answers["/v1/status"] = lambda: next(statuses)
    daemon.answers["/v1/upgrade"] = {"ok": True, "pid": 1, "from": "1.0", "to": "2.0"}
    assert ctl("upgrade")[:2] == (0, "The daemon now runs 2.0 as pid 2 (it was 1.0).\n")


def test_logs_show_ranks_and_launches_and_escape_controls(daemon, ctl):
    second = json.dumps({"launch": 2, "rank": None, "text": "\x1b]0;x\a"}).encode() + b"\n"
    daemon.answers["/v1/slots/a/logs"] = [LINE, second[:9], second[9:]]
    assert ctl("logs", "a")[1] == "[0] hello\n--- launch 2 ---\n\\x1b]0;x\\x07\n"
    assert ctl("logs", "a", "--json")[1] == f"{json.dumps(LINE)}\n{second.decode()}"


def test_events_name_the_caller_and_say_a_cause_once(daemon, ctl):
    daemon.answers["/v1/events"] = [
        event("start", "command", uid=0),
        event("it died; gave up", "failure"),
        event("failed: it died"),
    ]
    assert [line[21:] for line in ctl("events")[1].splitlines()] == [
        "command  a: start (uid 0)",
        "failure  a: it died; gave up",
        "state    a: failed",
    ]


def test_a_bundle_is_private_and_never_overwrites(daemon, ctl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    daemon.answers["/v1/bundle"] = [b"first ", b"archive"]
    saved, other = (Path(json.loads(ctl("bundle", "--json")[1])["path"]) for _ in range(2))
    daemon.answers["/v1/bundle"] = [b"second"]
    assert ctl("bundle", "-o", saved)[0] == 1
    assert (saved.read_bytes(), saved.stat().st_mode & 0o777) == (b"first archive", 0o600)
    assert saved != other


def test_a_bundle_that_is_cut_off_leaves_no_file(daemon, ctl, tmp_path):
    daemon.answers["/v1/bundle"] = [b"half", EOFError]
    code, _, err = ctl("bundle", "-o", tmp_path / "b.tar.gz")
    assert (code, os.listdir(tmp_path)) == (5, []) and "went away" in err


def test_a_failed_rollout_leads_to_the_log_of_the_launch_that_failed(daemon, ctl):
    failed = failure(advice="See `trtllmctl logs a`.")
    result = {"name": "a", "ok": False, "state": "backoff", "reason": "no", "failure": failed}
    daemon.answers["/v1/rollout"] = OK | {"ok": False, "results": [result], "error": "It is back."}
    daemon.answers["/v1/status"] = status(slot("a", launch=2))
    lines = ctl("rollout", "a")[1].splitlines()
    assert "a: did not come up" in lines
    assert "  Advice: See `trtllmctl logs a --previous`." in lines


def test_wait_gives_a_daemon_time_to_open_its_socket(daemon, ctl, tmp_path, monkeypatch):
    daemon.answers["/v1/wait"] = OK
    late = tmp_path / "late"
    assert ctl("-s", late, "wait", "--all", "--timeout", "1ms")[0] == 5
    monkeypatch.setattr("trtllmd.ctl.client.time.sleep", lambda _: late.symlink_to(daemon.path))
    assert ctl("-s", late, "wait", "--all")[0] == 0


def test_an_error_on_a_terminal_breaks_between_words(tmp_path):
    path = str(tmp_path / ("s" * 90))
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        env = os.environ | {"TERM": "xterm"}
        subprocess.run([TRTLLMCTL, "-s", path, "status"], stderr=terminal, env=env)
        seen = b""
        while b"TRTLLMD_SOCKET" not in seen:
            seen += screen.read(4096)
    assert [line for line in seen.decode().splitlines() if len(line) > 80] == [f"  {path}:"]


def test_an_unreachable_daemon_is_missing_or_stale(ctl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, _, err = ctl("-s", "s", "status")
    assert code == 5 and "missing. Start it" in err
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("s")
    code, _, err = ctl("-s", "s", "status")
    assert code == 5 and "stale" in err


def test_a_forbidden_socket_says_who_may_use_it(daemon):
    os.chmod(daemon.path, 0)
    ran = subprocess.run([*nobody.prefix(), TRTLLMCTL, "status"], capture_output=True, text=True)
    assert ran.returncode == 5 and "forbidden. Run as root" in ran.stderr


def test_a_frozen_daemon_does_not_hang_a_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind("s")
        frozen.listen(0)
        for _ in range(3):  # the later ones find the backlog full
            with pytest.raises(CommandError, match="does not answer"):
                Client("s").get("/v1/status", timeout=0.01)


def start(*argv, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([TRTLLMCTL, *argv], env=os.environ | {"TERM": "xterm"}, **streams)


def test_ctrl_c_ends_a_follow_quietly(daemon):
    daemon.answers["/v1/slots/a/logs"] = [LINE, ...]
    with start("logs", "a", "-f") as process:
        assert process.stdout.readline() == b"[0] hello\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")


def test_a_closed_pipe_ends_it_quietly(daemon):
    daemon.answers["/v1/slots/a/logs"] = [LINE]
    reader, writer = os.pipe()
    os.close(reader)
    with start("logs", "a", stdout=writer) as process:
        os.close(writer)
        assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.fixture
def terminal():
    ours, theirs = pty.openpty()

    def expect(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 4096)

    yield theirs, expect
    os.close(ours)
    os.close(theirs)


def test_a_terminal_gets_progress(daemon, terminal):
    device, expect = terminal
    shown = threading.Event()
    daemon.answers["/v1/status"] = status(slot("a", "starting", loading_seconds=5))
    daemon.answers["/v1/start"] = lambda: shown.wait(60) and OK
    with start("start", "a", stderr=device) as process:
        expect(b"a starting: loading (5s so far)")
        shown.set()
        assert process.wait() == 0


def test_watch_outlasts_the_daemon(daemon, terminal):
    device, expect = terminal
    daemon.answers["/v1/status"] = status(slot())
    with start("status", "--watch", stdout=device) as process:
        try:
            expect(b"slot-1")
            os.unlink(daemon.path)
            expect(b"can't reach the daemon")
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")


def test_watch_redraws_only_as_many_rows_as_the_terminal_has(daemon, terminal):
    device, expect = terminal
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 5, 80, 0, 0))
    daemon.answers["/v1/status"] = status(*(slot(f"slot-{number}") for number in range(9)))
    with start("status", "--watch", stdout=device) as process:
        try:
            expect(b"... and 7 more lines\r\n\x1b[?7h\r" + b"\x1b[A" * 4 + b"\x1b[J")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def test_it_imports_nothing_heavy():
    code = (
        "import pkgutil, sys, trtllmd.ctl as ctl; before = set(sys.modules)\n"
        "for m in pkgutil.iter_modules(ctl.__path__): __import__(f'{ctl.__name__}.{m.name}')\n"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    outside = {name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names}
    assert {name for name in outside if not name.startswith("trtllmd.ctl")} <= {
        f"trtllmd.common{name}" for name in ("", ".folders", ".net", ".terminal", ".text", ".units")
    }
    assert not {"http.client", "asyncio", "dataclasses"} & set(loaded)
