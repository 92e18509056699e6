"""Secrets appear in no output, bundle or command line of ours."""

import contextlib
import gzip
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import server
from tests.support.operator import next_failure
from tests.support.waiting import until

NAMES = ("HF_TOKEN", "AWS_ACCESS_KEY", "MY_SECRET_THING", "DB_PASSWORD", "FROM_FILE", "OUR_TOKEN")
SECRETS = {name: f'hush{at}"\\é-{at}hush' for at, name in enumerate(NAMES)}
TELL = "printf '%s\\n' " + " ".join(f'"error: ${name}"' for name in NAMES)


def everything_shown(node, *slots):
    commands = [("status",), ("events",), ("gpus",), ("endpoints",), ("reload", "--dry-run")]
    commands += [(command, slot) for slot in slots for command in ("explain", "logs")]
    ran = [node.ctl(*command, "--json") for command in commands]  # the text is made from these
    shown = {" ".join(one.args[3:]): one.stdout + one.stderr for one in ran}
    shown["bundle"] = gzip.decompress(node.api("GET", "/v1/bundle").body).decode()
    shown["metrics"] = node.api("GET", "/metrics").text
    shown["the daemon's log"] = node.output()
    for path in node.state_dir.rglob("*"):
        shown[path] = path.read_text() if path.is_file() else ""
    return shown


def leaks(shown):
    return {place: text for place, text in shown.items() if "hush" in text}


@pytest.mark.parametrize("mpi", [5], indirect=True)
def test_a_server_gets_its_secrets_and_nobody_else_does(node, mpi):
    env = {name: SECRETS[name] for name in NAMES[:4]}
    (node.folder / "env").write_text(f"FROM_FILE='{SECRETS['FROM_FILE']}'\n")
    node.env["OUR_TOKEN"] = SECRETS["OUR_TOKEN"]
    echoing = {**server.INFERENCE, "path": "/info", "expect": '"argv"'}
    serving = server.slot(
        ranks=2, health={"inference": echoing, "headers": {"X-Pass": "hush-hush"}}
    )
    serving["command"][:0] = ["sh", "-c", f'{TELL}; exec "$@"', "sh"]
    dying = {"runtime": "command", "command": ["sh", "-c", f"{TELL}; exit 1"], "restart": "never"}
    hooks = {"post_stop": ["sh", "-c", f"{TELL}; exit 1"]}
    node.start({"a": serving, "b": dying}, defaults={"env": env, "env_file": "env", "hooks": hooks})

    old = node.wait_state("a", "ready")
    assert SECRETS.items() <= node.ask("a", "/info").json["env"].items()
    shown = {}
    for process in node.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            shown[process.pid] = " ".join(process.cmdline())
    assert "error: <redacted>" in next_failure(node, "b")["evidence"]
    node.ask(old, "/control/health", mode="fail")  # the evidence of a kill holds the last lines
    assert any("<redacted>" in line for line in next_failure(node, "a")["evidence"])
    until(lambda: any(event["kind"] == "hook" for event in node.events()), "a failed hook")

    shown |= everything_shown(node, "a", "b")
    shown["start"] = node.ctl("start", "b").stdout
    shown |= {command: node.trtllmd(command, "--json").stdout for command in ("plan", "doctor")}
    assert leaks(shown) == {}
    assert "error: <redacted>" in shown["bundle"] and "<redacted>" in shown["logs a --json"]


def test_a_replaced_secret_stays_hidden_in_old_logs(node):
    def telling(value):
        command = ["sh", "-c", "echo $HF_TOKEN; exec sleep 3600"]
        return {"a": {"runtime": "command", "command": command, "env": {"HF_TOKEN": value}}}

    node.run(telling("hush-old"))
    until(lambda: "hush-old" in node.log("a"), "the server's output")
    changed = node.reload(telling("hush-new"))
    assert "env.HF_TOKEN" in changed.stdout and "hush" not in changed.stdout
    assert node.ctl("logs", "a", "--previous").stdout == "<redacted>\n"


def test_a_strangers_secret_is_not_shown_with_its_command(node):
    port = node.ports.take()
    holder = node.folder / "h"
    holder.write_text(
        f"import socket\ns = socket.create_server(('127.0.0.1', {port}))\nprint()\ninput()"
    )
    argv = ["py", "-u", "h", "--api-key", "hush-theirs"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        argv, executable=os.path.realpath(sys.executable), cwd=node.folder, **pipes
    ) as stranger:
        try:
            stranger.stdout.readline()
            node.start({"a": server.slot(ports={"http": port})})
            assert "--api-key <redacted>" in node.wait_state("a", "waiting")["reason"]
            assert "hush" not in node.output()
        finally:
            stranger.send_signal(signal.SIGKILL)


def test_after_a_restart_only_logs_that_can_still_be_masked_are_passed_on(node, tmp_path):
    def keyed(key):
        script = 'echo "its key is $API_KEY"; exec sleep 600'
        return {"runtime": "command", "command": ["sh", "-c", script], "env": {"API_KEY": key}}

    def has_logged(count):
        until(lambda: node.log("a").count("its key is") == count, "the server's line")

    node.run({"a": keyed("first-key-123")})
    has_logged(1)
    assert node.reload({"a": keyed("second-key-456")}).returncode == 0
    has_logged(2)
    node.stop()
    shutil.rmtree(node.runtime_dir, ignore_errors=True)
    node.run()
    has_logged(3)

    shown = node.ctl("logs", "a", "--since", "1h").stdout
    assert node.ctl("bundle", "-o", tmp_path / "b.tar.gz").returncode == 0
    for text in (shown, gzip.decompress((tmp_path / "b.tar.gz").read_bytes()).decode()):
        assert "first-key-123" not in text and "second-key-456" not in text
        assert text.count("log of launch 1 is withheld") == 1
        assert text.count("its key is <redacted>\n") == 2


def test_a_hooks_webhook_and_a_key_from_the_servers_own_file_stay_hidden(node):
    (node.folder / "settings").write_text("non-default args: {'api_key': ['hush-file']}\n")
    hook = ["true", "-H", "X-API-Key: hush-header", "https://hooks.invalid/services/hush-url"]
    command = ["sh", "-c", "cat settings; exec sleep 3600"]
    node.run({"a": {"runtime": "command", "command": command, "hooks": {"on_event": hook}}})
    until(lambda: "hush-file" in node.log("a"), "the server's output")
    until(lambda: "on_event" in node.ctl("history", "a", "--json").stdout, "its version")
    shown = everything_shown(node, "a") | {"history": node.ctl("history", "a", "--json").stdout}
    assert list(leaks(shown)) == []
