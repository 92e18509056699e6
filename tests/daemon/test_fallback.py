"""A start with a bad config runs what ran last."""

import os
import pty
import shutil
import signal
import socket
import subprocess

import pytest

from tests.gateway import upstream
from tests.gateway.conftest import CHAT, Gateway
from tests.support import server
from tests.support.programs import program
from tests.support.waiting import PATIENCE, until
from trtllmd.common import folder_calls
from trtllmd.daemon import fallback, startup
from trtllmd.state import files
from trtllmd.state.records import Fallback, NodeState

KEY, TOKEN, PASSWORD = "sk-the-first-key", "hf_in_an_env_file", 'a "quoted", pass\\word'
REFUSED = "the config on disk was refused"


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def boot(node):
    """Stops the service, loses what a reboot would, and starts it. Returns its warnings."""
    if node.keeper.poll() is None:
        assert node.stop() == 0
    shutil.rmtree(node.runtime_dir)
    node.spawn()
    return " ".join(node.wait_daemon()["daemon"]["warnings"])


def info(node, name):
    return node.ask(node.wait_state(name, "ready"), "/info").json


def stored_text(node):
    files = (path for path in node.state_dir.rglob("*") if path.is_file())
    return "".join(path.read_text(errors="replace") for path in files)


TYPOS = {
    "a key": lambda node: edit(node.config, "runtime =", "runtme ="),
    "a value": lambda node: edit(node.config, "virtual_gpus = 8", 'virtual_gpus = "many"'),
    "a header": lambda node: edit(node.config, "[node]", "[node"),
    "the secret's own quote": lambda node: edit(node.config, f'{KEY}"', KEY),
    "too many GPUs": lambda node: edit(node.config, "gpus = 1", "gpus = [99]"),
    "a path": lambda node: edit(node.config, "[slots.b]", '[slots.b]\nworkdir = "/nowhere"'),
}


@pytest.mark.parametrize("typo", TYPOS)
def test_a_typo_that_reload_refused_costs_no_server_at_the_next_boot(node, typo):
    (node.folder / "env").write_text(f"HF_TOKEN={TOKEN}\n")
    secrets = {"env": {"DB_PASSWORD": PASSWORD, "API_KEY": KEY}, "env_file": "env"}
    before = node.run({"a": server.slot(gpus=1, **secrets), "b": server.slot(), "c": server.slot()})
    node.ctl("stop", "c")
    good, environment = node.config.read_text(), info(node, "a")["env"]
    TYPOS[typo](node)
    assert node.ctl("reload").returncode == 2

    for _ in range(2):
        assert REFUSED in boot(node) and str(node.config) in node.ctl("status").stdout
        after = node.wait_ready()
        assert [after[name]["state"] for name in "abc"] == ["ready", "ready", "stopped"]
        for name in ("HF_TOKEN", "DB_PASSWORD", "API_KEY", "CUDA_VISIBLE_DEVICES"):
            assert info(node, "a")["env"][name] == environment[name]
        assert after["a"]["ports"] == before["a"]["ports"]
    assert not [one for one in (KEY, TOKEN, "quoted") if one in stored_text(node) + node.output()]
    assert (node.state_dir / "fallback.json").stat().st_mode & 0o077 == 0

    node.config.write_text(good)
    changes = node.api("POST", "/v1/reload", {}).json["changes"]
    assert {change["kind"] for change in changes} == {"untouched"}
    assert node.status()["daemon"]["warnings"] == []


def respawn(node):
    """Kills the daemon once it has stored its plan. Returns the next one's warnings."""
    until((node.runtime_dir / "launches/in-force.json").exists, "the plan")
    os.kill(daemon := node.daemon_pid, signal.SIGKILL)
    return " ".join(node.wait_daemon(other_than_pid=daemon)["daemon"]["warnings"])


def test_the_warning_outlasts_a_daemon(node):
    node.run({"a": server.slot()})
    edit(node.config, "runtime =", "runtme =")
    assert REFUSED in (warning := boot(node)) and respawn(node) == warning
    assert "trtllmd_config_refused 1.0" in node.api("GET", "/metrics").text


def test_a_good_start_neither_reads_nor_rewrites_the_settings(node, monkeypatch):
    node.run({"a": server.slot(env={"API_KEY": KEY})})
    node.stop()
    os.link(stored := node.state_dir / "fallback.json", first := node.folder / "first")
    boot(node)
    node.stop()
    assert stored.samefile(first)
    monkeypatch.setattr(fallback, "find", lambda *_: pytest.fail("it was read"))
    assert [*startup.choose(str(node.config), None).in_force.blueprints] == ["a"]


def test_a_dead_mount_with_many_files_costs_no_long_wait_for_each(node, monkeypatch):
    def hang(call, timeout=folder_calls.TIMEOUT):
        waits.append(timeout)
        raise folder_calls.Hung("/mount")

    for name in "abcd":
        (node.folder / name).write_text("NAME=value\n")
    node.run({name: server.slot(env_file=name) for name in "abcd"})
    node.stop()
    stored, waits = files.load(node.state_dir / "fallback.json", Fallback), []
    state = NodeState(salt="", origins={name: f"/mount/{name}.toml" for name in "abcd"})
    monkeypatch.setattr(folder_calls.Call, "result", hang)
    config, _ = fallback.restore(stored, state)
    assert [slot.env_file_is_unread for slot in config.slots.values()] == [True] * 4
    assert (len(waits), waits.count(folder_calls.TIMEOUT)) == (9, 2)  # one for each kind of file


def test_a_key_that_was_taken_out_stays_out_and_only_its_slot_waits(node):
    node.run({"a": server.slot(env={"API_KEY": KEY}), "b": server.slot()})
    good = node.config.read_text()
    edit(node.config, KEY, "sk-the-second-key")
    edit(node.config, "[node]", f"# It was {KEY}.\n[nod]")
    boot(node)
    node.wait_state("b", "ready")
    assert "no longer in the config" in node.wait_state("a", "waiting")["reason"]

    edit(node.config, "sk-the-second-key", KEY)
    boot(node)
    assert info(node, "a")["env"]["API_KEY"] == KEY

    edit(node.config, f'"{KEY}"', '"sk-the-second-key"')
    boot(node)
    node.wait_state("a", "waiting")
    node.config.write_text(good.replace(KEY, "sk-the-second-key"))
    assert node.ctl("reload").returncode == 0
    assert info(node, "a")["env"]["API_KEY"] == "sk-the-second-key"


def test_a_slot_with_a_bad_env_file_waits_for_it_while_the_others_start(node):
    (env := node.folder / "env").write_text(f"HF_TOKEN={TOKEN}\n")
    node.run({"a": server.slot(env_file="env"), "b": server.slot()})
    env.write_text(f"HF_TOKEN {TOKEN}\n")
    assert REFUSED in boot(node)
    node.wait_state("b", "ready")
    assert "expected NAME=value" in node.wait_state("a", "waiting")["reason"]
    env.write_text(f"HF_TOKEN={TOKEN}\n")
    assert info(node, "a")["env"]["HF_TOKEN"] == TOKEN


@pytest.mark.parametrize("line", ["LEVEL: debug", 'LEVEL="debug'])
def test_a_bad_line_that_was_added_to_an_env_file_costs_no_server(node, line):
    (env := node.folder / "env").write_text(f"HF_TOKEN={TOKEN}\n")
    node.run({"a": server.slot(env_file="env")})
    env.write_text(f"{line}\nHF_TOKEN={TOKEN}\n")
    for _ in range(2):
        assert REFUSED in boot(node)
        assert info(node, "a")["env"]["HF_TOKEN"] == TOKEN
    assert "HF_TOKEN" not in (node.state_dir / "fallback.json").read_text()


def test_a_slot_that_has_lost_a_variable_to_a_bad_line_waits_at_every_boot(node):
    (env := node.folder / "env").write_text(f"API_KEY={KEY}\nLEVEL=info\n")
    node.run({"a": server.slot(env_file="env")})
    env.write_text(f'API_KEY="{KEY}\nLEVEL=info\n')
    for _ in range(2):
        boot(node)
        assert "a quote is not closed" in node.wait_state("a", "waiting")["reason"]


@pytest.mark.parametrize("slip", ["gateway port", "gateway address", "front port", "haproxy"])
def test_a_listener_that_reload_refused_closes_none_at_the_next_boot(node, slip):
    gateway, front, taken = Gateway(node), node.ports.take(), node.ports.take()
    gateway.start({"chat": upstream.slot("chat", front=front)})
    node.wait_ready()
    old, new = {
        "gateway port": (f"port = {gateway.port}", f"port = {taken}"),
        "gateway address": ("[gateway]", '[gateway]\naddress = "192.0.2.7"\nkeys_file = false'),
        "front port": (f"front = {front}", f"front = {taken}"),
        "haproxy": ('haproxy"', 'haprox"'),
    }[slip]
    edit(node.config, old, new)
    with socket.create_server(("127.0.0.1", taken)):
        assert node.ctl("reload").returncode == 2
        assert REFUSED in boot(node)
        gateway.wait()
        gateway.chat("chat")
        socket.create_connection(("127.0.0.1", front)).close()


def test_a_metrics_port_that_reload_refused_does_not_close_the_old_one_at_a_boot(node):
    port, taken = node.ports.take(), node.ports.take()
    node.run({"a": server.slot()}, node={"metrics": f"127.0.0.1:{port}"})
    edit(node.config, f"127.0.0.1:{port}", f"127.0.0.1:{taken}")
    with socket.create_server(("127.0.0.1", taken)):
        assert node.ctl("reload").returncode == 2
        assert REFUSED in boot(node)
        socket.create_connection(("127.0.0.1", port)).close()


def test_a_new_front_that_cannot_listen_keeps_out_no_other_edit_at_a_boot(node):
    node.settings["haproxy"], taken = program("haproxy"), node.ports.take()
    node.run({"a": server.slot("--version=1")})
    node.write({"a": server.slot("--version=2", front=taken)})
    with socket.create_server(("127.0.0.1", taken)):
        assert REFUSED not in boot(node)
        assert info(node, "a")["version"] == "2"


def test_an_address_is_no_secret_although_an_env_file_held_it(node):
    (env := node.folder / "env").write_text("HOST=127.0.0.1\n")
    node.settings["haproxy"] = program("haproxy")
    node.run({"a": server.slot(env_file="env", front=node.ports.take())})
    env.write_text("HOST=localhost\n")
    edit(node.config, "[node]", "[node")
    boot(node)
    assert info(node, "a")["env"]["HOST"] == "localhost"


def test_what_comes_back_is_the_last_proven_version(node):
    node.run({"a": server.slot("--version=1"), "gone": server.slot()})
    assert node.reload({"a": server.slot("--version=2")}).returncode == 0
    gate = node.gate()
    node.reload({"a": server.slot("--version=3", f"--gate={gate}")}, "--no-wait")
    gate.wait_for_arrival()
    edit(node.config, "runtime =", "runtme =")
    boot(node)
    assert (info(node, "a")["version"], [*node.by_name()]) == ("2", ["a"])


def test_an_emptied_include_costs_none_of_its_slots(node):
    node.write({"a": server.slot()})
    text = node.config.read_text()
    (included := node.folder / "a.toml").write_text(text[text.index("[slots") :])
    node.run({"b": server.slot()}, node={"include": ["a.toml"]})
    included.write_text("")
    assert "a.toml: is empty" in boot(node)
    assert {*node.wait_ready()} == {"a", "b"}
    node.stop()
    (node.state_dir / "fallback.json").unlink()
    assert "and so are its slots" in (warning := boot(node)) and respawn(node) == warning
    assert "trtllmd_config_refused 0.0" in node.api("GET", "/metrics").text


def test_a_late_mount_does_not_keep_out_an_edit(node):
    (mount := node.folder / "mount").mkdir()
    node.run({"a": server.slot(workdir=mount), "b": server.slot(workdir=mount), "c": server.slot()})
    node.stop()
    mount.rmdir()
    node.write(node.slots | {name: node.slots[name] | {"env": {"NEW": "1"}} for name in "bc"})
    assert boot(node) == ""
    assert info(node, "c")["env"]["NEW"] == "1"
    mount.mkdir()
    assert info(node, "b")["env"]["NEW"] == "1"


def test_a_metrics_address_that_cannot_be_had_costs_no_server(node):
    node.run({"a": server.slot()})
    node.write(node={"metrics": f"192.0.2.7:{node.ports.take()}"})
    assert "192.0.2.7" in boot(node)
    node.wait_state("a", "ready")


def test_what_a_start_could_not_open_is_warned_of_until_a_reload_opens_it(node):
    def told():
        warnings = str(node.status()["daemon"]["warnings"])
        is_refused = "trtllmd_config_refused 1.0" in node.api("GET", "/metrics").text
        return "node.metrics" in warnings, is_refused

    port = node.ports.take()
    node.run({"a": server.slot()}, node={"metrics": port})
    assert node.stop() == 0
    with socket.create_server(("127.0.0.1", port)):
        boot(node)
        node.wait_state("a", "ready")
    assert node.ctl("rollout", "a").returncode == 0  # It does not apply [node].
    assert told() == (True, True)
    assert node.ctl("reload").returncode == 0
    assert told() == (False, False)


def test_servers_that_outlived_the_service_are_adopted_in_spite_of_a_typo(node):
    pid = node.run({"a": server.slot()})["a"]["pid"]
    assert node.ctl("reload").returncode == 0  # It answers only once all is stored.
    node.kill_both()
    edit(node.config, "[node]", "[node")
    node.spawn()
    node.wait(lambda status: REFUSED in str(status["daemon"]["warnings"]), "the refusal")
    assert node.wait_state("a", "ready")["pid"] == pid


def test_the_gateway_opens_with_the_sound_lines_of_a_bad_keys_file(node):
    gateway = Gateway(node)
    gateway.set_keys(alice="sk-alices-key", bob="sk-bobs-key")
    gateway.start({"chat": upstream.slot("chat")})
    text = "# for José\nalice=sk-alices-key\ncarol sk-carols-key\njosé=sk-josés-key\n"
    (node.folder / "keys").write_text(text, encoding="latin-1")
    assert REFUSED in boot(node)
    gateway.wait()
    for name, status in (("alice", 200), ("bob", 401), ("carol", 401)):
        gateway.key = f"sk-{name}s-key"
        assert gateway.ask("POST", CHAT, {"model": "chat"}).status == status


def test_the_gateway_stays_closed_without_its_keys_file(node):
    gateway = Gateway(node)
    gateway.set_keys(alice="sk-alices-key")
    gateway.start({"chat": upstream.slot("chat")})
    (node.folder / "keys").unlink()
    assert REFUSED in boot(node)
    assert "the gateway stays closed" in " ".join(node.ctl("status").stdout.split())
    pid = node.wait_state("chat", "ready")["pid"]
    with pytest.raises(ConnectionRefusedError):
        gateway.ask("GET", "/health")
    gateway.set_keys(alice="sk-alices-key")
    assert node.ctl("reload").returncode == 0
    gateway.wait()
    gateway.key = "sk-alices-key"
    assert gateway.ask("POST", CHAT, {"model": "chat"}).status == 200
    assert node.slot("chat")["pid"] == pid


def test_at_a_terminal_or_with_another_file_a_bad_config_is_still_refused(node):
    node.run({"a": server.slot()})
    node.stop()
    edit(node.config, "runtime =", "runtme =")
    ours, theirs = pty.openpty()
    argv = [node.scripts / "trtllmd", "run", "-c", node.config]
    with open(ours, "rb", 0) as terminal, open(theirs, "wb") as stderr:
        assert subprocess.run(argv, stderr=stderr, env=node.env, timeout=PATIENCE).returncode == 2
        assert b"runtme" in terminal.read(4096)
    node.config = node.config.rename(node.folder / "other.toml")
    assert node.trtllmd("run").returncode == 2


def test_a_byte_that_is_not_utf_8_in_a_comment_costs_no_slot(node):
    (env := node.folder / "env").write_text(f"HF_TOKEN={TOKEN}\n")
    node.run({"a": server.slot(env={"API_KEY": KEY}, env_file="env")})
    for file in (env, node.config):
        file.write_bytes(file.read_bytes() + "# for José\n".encode("latin-1"))
    assert REFUSED in boot(node)
    node.wait_state("a", "ready")
    assert (info(node, "a")["env"]["API_KEY"], info(node, "a")["env"]["HF_TOKEN"]) == (KEY, TOKEN)
