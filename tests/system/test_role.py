"""The role, through the example playbook and a real ansible-playbook. Tests share one host."""

import json
import re
from os.path import dirname

import pytest
import tomli

from tests.support.certificates import write_certificate, write_expired_certificate
from tests.support.waiting import until
from tests.system.box import CONFIG
from trtllmd import __version__

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

SECRET, VAULTED = "hf_0pen5esame0pen5esame", "v4ulted-v4ulted"
STRINGS = {
    "NUMBER": "007",
    "TRUTH": "true",
    "DATE": "2026-01-01",
    "LIST": "[1, 2]",
    "JSON": '{"a": null}',
    "EMPTY": "",
    "ESCAPES": "\"\"\" ''' \\n \\ \t\x7f é 🙂 # $HOME %n",
    "LINES": 'x"\n[slots.injected]\nruntime = "command"\n',
}
IDLE = {"runtime": "command", "command": ["sleep", "infinity"], "gpus": 0}
DROP_IN = "/etc/systemd/system/trtllmd.service.d/ansible.conf"
# Each is valid, but systemd-run would refuse it, or a careless trial would fail or do harm.
AWKWARD_SETTINGS = [
    "EnvironmentFile=%E/%N/unit.env",
    "RuntimeDirectory=trtllmd",
    "RuntimeDirectoryMode=0755",
    "CacheDirectory=models",
    "ReadWritePaths=/var/cache/models /var/lib/%N -/data/optional",
    "ExecStart=",
    "ExecStart=/usr/local/bin/trtllmd run --hang-timeout 30s",
    "ExecStartPre=+touch /run/disturbed",
    "ExecStopPost=+touch /run/disturbed",
    "StandardError=truncate:/root/service.log",
    "MemoryLimit=1T",  # systemd only says that this is deprecated.
]
SETTINGS = """
[defaults]
interpreter_python = /usr/bin/python3
vault_password_file = /root/vault-password
[connection]
pipelining = true
"""
# It is a second network namespace inside the box.
ANOTHER_HOST = """
touch /run/outside
unshare --net=/run/outside true
ip link add inside type veth peer name outside netns /run/outside
ip address add 192.0.2.1/24 dev inside
ip link set inside up
nsenter --net=/run/outside sh -c 'ip address add 192.0.2.2/24 dev outside; ip link set outside up'
"""
WEB_ON_50051 = """
[slots.web]
runtime = "command"
command = "python3 -m http.server {http_port}"
ports.http = 50051
gpus = 0
health.path = "/"
"""


class Fleet:
    def __init__(self, box):
        self.box, self.playbook = box, "/src/ansible/site.yml"
        box.write("/etc/ansible/ansible.cfg", SETTINGS)
        box.write("/root/vault-password", "password")
        vault = box.run("/opt/ansible/bin/ansible-vault", "encrypt_string", "-n", "vault", VAULTED)
        box.write("/root/vault.yml", vault[vault.index("vault:") :])
        box.run("sh", "-ec", "cp -r /src /root/code; useradd alice")
        env = {**STRINGS, "HF_TOKEN": SECRET, "API_KEY": "{{ vault }}"}
        self.variables = {
            "trtllmd_wheel": box.build_wheel("/root/code", "/root/dist"),
            "trtllmd_node": box.node | {"mpirun": None},  # found only on the service's PATH
            "trtllmd_unit_settings": [f"Environment=PATH={dirname(box.node['mpirun'])}:/usr/bin"],
            "trtllmd_defaults": {"health": {"timeout": "30s"}, "memory_max": None},
            "trtllmd_slots": {"t": box.triton, "idle": IDLE | {"env": env}},
            "trtllmd_operators": ["alice"],
        }

    def play(self, *flags, hosts=("one",), slots=None, without=None, **changes):
        """Every name in `hosts` is the box. Root's umask is the strictest."""
        variables = self.variables | changes
        if slots:
            variables["trtllmd_slots"] = variables["trtllmd_slots"] | slots
        variables.pop(without, None)
        inventory = {"gpu_nodes": {"hosts": dict.fromkeys(hosts), "vars": variables}}
        self.box.write("/root/fleet.json", json.dumps(inventory))
        playbook = ["/opt/ansible/bin/ansible-playbook", self.playbook, "--diff", "-vvv"]
        options = ["-c", "local", "-i", "/root/fleet.json", "-e", "@/root/vault.yml", *flags]
        run = self.box.attempt("sh", "-c", 'umask 077; exec "$@"', "sh", *playbook, *options)
        print(re.sub(r"(?m)^(<\w+> |Using module|Pipelining|task path).*\n", "", run.stdout))
        assert SECRET not in run.stdout and VAULTED not in run.stdout
        return run

    def converge(self, *flags, **changes):
        """Returns how many tasks changed something."""
        run = self.play(*flags, **changes)
        assert run.returncode == 0
        return int(re.search(r"ok=\d+ +changed=(\d+)", run.stdout)[1])

    def adopt(self, **changes):
        self.variables |= changes
        return self.converge()

    def servers(self):
        """Changes if any server, or the unit, is restarted."""
        return self.box.serving("t"), self.box.slot("idle")["pid"], self.box.unit("InvocationID")

    def set_version(self, version):
        edit = f's/^__version__ = .*/__version__ = "{version}"/'
        self.box.run("sed", "-i", edit, "/root/code/trtllmd/__init__.py")

    def build(self, version, wheel_version):
        """A wheel whose code reports `version`, whatever the number in its name."""
        self.set_version(version)
        fixed = f's/^dynamic = .*/version = "{wheel_version}"/; /^version = {{ attr/d'
        self.box.run("sh", "-ec", f"sed '{fixed}' /src/pyproject.toml >/root/code/pyproject.toml")
        return self.box.build_wheel("/root/code", "/root/dist")

    def commit(self, version):
        self.set_version(version)
        git = "git -C /root/code -c user.name=Test -c user.email=test@localhost"
        self.box.run("rm", "-rf", "/root/code/build")
        self.box.run("sh", "-ec", f"{git} init; {git} add .; {git} commit -m {version}")

    def internal_port(self):
        mpirun = self.box.serving("t")[0]
        listeners = self.box.run("ss", "--listening", "--tcp", "--numeric", "--processes")
        return re.search(rf"0\.0\.0\.0:(\d+) .*pid={mpirun},", listeners)[1]

    def is_reachable(self, port):
        """Says whether ANOTHER_HOST can connect."""
        connect = f"import socket; socket.create_connection(('192.0.2.1', {port}), 1)"
        outside = ("nsenter", "--net=/run/outside")
        return self.box.attempt(*outside, "python3", "-c", connect).returncode == 0

    def is_config_refused(self):
        ask = (
            "import socket; s = socket.socket(socket.AF_UNIX);"
            "s.connect('/run/trtllmd/control.sock'); s.send(b'GET /metrics HTTP/1.0\\r\\n\\r\\n');"
            "print(s.makefile().read())"
        )
        page = self.box.run("python3", "-c", ask)
        return re.search(r"(?m)^trtllmd_config_refused (\d)", page)[1] == "1"

    def ports_check(self):
        checks = json.loads(self.box.attempt("trtllmd", "doctor", "--json").stdout)["checks"]
        return next(check for check in checks if check["name"] == "open-ports")

    def running_version(self):
        return self.box.status()["daemon"]["version"]


@pytest.fixture(scope="module")
def fresh(box):
    return Fleet(box)


@pytest.fixture
def fleet(fresh):
    if not fresh.box.exists("/run/trtllmd"):
        assert fresh.converge() > 0
        assert {slot["state"] for slot in fresh.box.status()["slots"]} == {"ready"}
    return fresh


def test_check_mode_works_on_a_fresh_host_and_touches_nothing(fresh):
    assert fresh.converge("--check") > 0
    listing = "find /etc /opt/trtllmd /usr/local /var/lib -path '*trtllm*' 2>/dev/null"
    assert fresh.box.attempt("sh", "-c", f"{listing}; getent passwd trtllmd").stdout == ""


def test_an_install_serves_and_keeps_every_string_as_it_was(fleet):
    box = fleet.box
    box.serving("t")
    assert box.unit("UnitFileState") == "enabled"
    box.run("cmp", "/src/systemd/trtllmd.service", box.unit("FragmentPath"))
    box.run("runuser", "-u", "alice", "trtllmctl", "status")
    assert box.run("stat", "--format=%U %G %a", CONFIG) == "root trtllmd 640"
    env = tomli.loads(box.run("cat", CONFIG))["slots"]["idle"]["env"]
    assert env == {**STRINGS, "HF_TOKEN": SECRET, "API_KEY": VAULTED}
    assert SECRET not in box.run("journalctl")


def test_a_second_run_changes_nothing(fleet):
    before = fleet.servers(), fleet.box.status()["daemon"]["pid"]
    assert fleet.converge() == fleet.converge("--check") == 0
    assert (fleet.servers(), fleet.box.status()["daemon"]["pid"]) == before


def test_other_hosts_reach_the_clients_ports_and_no_other_whatever_is_reloaded(fleet):
    box, is_reachable, doctor = fleet.box, fleet.is_reachable, fleet.ports_check
    box.run("sh", "-ec", ANOTHER_HOST)
    internal = fleet.internal_port()
    assert (is_reachable(internal), doctor()["status"]) == (False, "ok")

    # This port lies among those that the kernel hands to mpirun, and the role never hears of it.
    config = box.run("cat", CONFIG)
    box.run("dd", f"of={CONFIG}", text=f"{config}\n{WEB_ON_50051}")
    box.run("trtllmctl", "reload")
    until(lambda: is_reachable(50051), "the new port")
    box.run("sh", "-ec", "systemctl start nftables; systemctl reload nftables")
    until(lambda: doctor()["status"] == "ok", "the rule's return after a flush")
    assert (is_reachable(internal), is_reachable(50051)) == (False, True)
    box.run("dd", f"of={CONFIG}", text=f"{config}\n")
    box.run("trtllmctl", "reload")

    assert fleet.converge(trtllmd_firewall=False) > 0
    assert is_reachable(internal) and internal in doctor()["detail"]
    fleet.converge()


def test_the_gateway_keeps_a_large_body_within_the_units_sandbox(fleet):
    ask = (
        "import http.client, json; client = http.client.HTTPConnection('127.0.0.1', 7999);"
        "client.request('POST', '/v1/completions', json.dumps({'x': 'x' * 10**6, 'model': 'm'}));"
        "print(client.getresponse().read())"
    )
    assert fleet.converge(trtllmd_gateway={"port": 7999}) > 0
    assert "there is no model" in fleet.box.run("python3", "-c", ask)
    fleet.converge()


def test_the_gateways_keys_are_delivered_and_no_failure_brings_a_revoked_one_back(fleet):
    def play(keys, **changes):
        gateway = {"port": 7999, "keys_file": "keys"}
        files = {"keys": keys, "env": f"START={keys[:4].encode().hex()}\n"}
        return fleet.play(trtllmd_gateway=gateway, trtllmd_files=files, **changes)

    def in_effect():
        return box.status()["daemon"]["gateway"]["keys"], box.run(
            "sh", "-c", "cat /etc/trtllmd/keys*"
        )

    box, before = fleet.box, fleet.servers()
    assert play("alice={{ vault }}\n").returncode == 0
    assert box.run("stat", "--format=%U %G %a", "/etc/trtllmd/keys") == "root trtllmd 640"
    assert play(f"bob={SECRET}\n").returncode == 0
    assert in_effect() == (["bob"], f"bob={SECRET}")
    assert "changed=0" in play(f"bob={SECRET}\n").stdout
    refused = play(f"bob {SECRET}\n")
    assert refused.returncode != 0 and re.search(r"(?m)^/etc.*keys:1: expected", refused.stdout)
    assert "Put back: env and keys.\nAny key or secret" in refused.stdout
    assert in_effect() == (["bob"], f"bob={SECRET}")
    assert not fleet.is_config_refused() and box.status()["daemon"]["warnings"] == []

    box.run("sh", "-c", "cd /etc/trtllmd; echo bad >>keys; trtllmctl reload; sed -i 2d keys")
    assert fleet.is_config_refused()
    assert play(f"bob={SECRET}\n").returncode == 0
    assert not fleet.is_config_refused() and box.status()["daemon"]["warnings"] == []

    typo, broken = IDLE | {"gpuz": 1}, IDLE | {"command": ["false"], "health": {"path": "/"}}
    assert "Put back: env and keys." in play("eve sk-1\n", slots={"b": typo}).stdout
    for name, slot, put_back in (("carol", typo, "env"), ("dan", broken, "config and env")):
        said = play(f"{name}=sk-{name}\n", slots={"b": slot}).stdout
        assert in_effect() == ([name], f"{name}=sk-{name}")
        assert f"Put back: {put_back}.\nThe gateway has its new keys." in said
    assert fleet.servers() == before
    fleet.converge()


def test_a_failed_play_keeps_a_good_new_certificate_and_a_bad_one_holds_up_no_key(fleet, tmp_path):
    def certificate(write=write_certificate):
        write(path := tmp_path / "tls.pem")
        return path.read_text()

    def play(text, key, **changes):
        gateway = {"port": 7999, "keys_file": "keys", "certificate": "tls.pem"}
        files = {"keys": f"{key}=sk-{key}\n", "tls.pem": text}
        return fleet.play(trtllmd_gateway=gateway, trtllmd_files=files, **changes)

    def is_in_effect(text, key):
        ask = "import ssl; print(ssl.get_server_certificate(('127.0.0.1', 7999)))"
        assert box.run("sh", "-c", "cat /etc/trtllmd/tls.pem*") == text.strip()
        assert box.status()["daemon"]["gateway"]["keys"] == [key]
        return until(lambda: box.run("python3", "-c", ask) in text, "the certificate")

    box, renewed = fleet.box, certificate()
    assert play(certificate(), "alice").returncode == 0
    said = play(renewed, "alice", slots={"b": IDLE | {"gpuz": 1}}).stdout
    assert "Put back: nothing.\nThe gateway has its new certificate." in said
    assert is_in_effect(renewed, "alice")
    expired = certificate(write_expired_certificate)
    for key, bad, why in (("bob", "no PEM", "as PEM"), ("carol", expired, "has expired")):
        said = play(bad, key).stdout
        assert re.search(rf"{why}.*\nPut back: .*tls.pem.\nThe gateway has its new keys.", said)
        assert is_in_effect(renewed, key)
    fleet.converge()


def test_a_bad_variable_leaves_the_old_config_and_stops_the_roll(fleet):
    before = fleet.servers(), fleet.box.run("sh", "-c", "cat /etc/trtllmd/*")
    # The message can count these out only if the check reads the service's own state.
    fleet.box.run("sh", "-ec", "for gpu in 4 5 6 7; do trtllmctl cordon $gpu; done")
    run = fleet.play(hosts=("one", "two"), slots={"extra": IDLE | {"gpus": 7}})
    fleet.box.run("sh", "-ec", "for gpu in 4 5 6 7; do trtllmctl uncordon $gpu; done")
    assert run.returncode != 0
    assert re.search(
        r"(?m)^/etc/trtllmd/trtllmd.toml.new:\d+: slots.extra.gpus: .*(only 2|cordon)", run.stdout
    )
    assert "[two]" not in run.stdout
    assert (fleet.servers(), fleet.box.run("sh", "-c", "cat /etc/trtllmd/*")) == before


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"trtllmd_gatway": {"port": 8080}}, "The role has no variable trtllmd_gatway."),
        ({"trtllmd_slots": None}, "trtllmd_slots is not set for this host."),
        ({"without": "trtllmd_slots"}, "trtllmd_slots is not set for this host."),
    ],
)
def test_a_misspelt_or_missing_variable_removes_nothing(fleet, changes, said):
    before = fleet.servers(), fleet.box.run("cat", CONFIG)
    run = fleet.play(**changes)
    assert run.returncode != 0 and f'"msg": "{said}' in run.stdout
    assert (fleet.servers(), fleet.box.run("cat", CONFIG)) == before


def test_a_config_that_fails_only_when_it_runs_is_taken_back(fleet):
    before = fleet.servers(), fleet.box.run("cat", CONFIG)
    broken = IDLE | {"command": ["sh", "-c", "echo out of luck; exit 3"], "health": {"path": "/"}}
    run = fleet.play(slots={"broken": broken})
    assert run.returncode != 0 and "out of luck" in run.stdout
    assert (fleet.servers(), fleet.box.run("cat", CONFIG)) == before
    assert [slot["name"] for slot in fleet.box.status()["slots"]] == ["t", "idle"]


def test_settings_that_the_unit_could_not_start_with_are_refused_and_no_others(fleet):
    def undisturbed():
        folder = box.run("stat", "--format=%a", "/run/trtllmd", "/run/trtllmd/heir.pid")
        return fleet.servers(), folder, box.run("cat", "/root/service.log")

    box, usual = fleet.box, fleet.variables["trtllmd_unit_settings"]
    box.write("/root/service.log", "an earlier line")
    before, drop_in = undisturbed(), box.run("cat", DROP_IN)
    for typo, why in (
        ("ReadWritePaths=/data/cahce", "No such file or directory"),
        ("SupplementaryGroups=vidoe", "216/GROUP"),
    ):
        run = fleet.play(trtllmd_unit_settings=[*usual, typo, f"Environment=TOKEN={SECRET}"])
        assert run.returncode != 0
        assert re.search(rf"(?m)^trtllmd could not start with `{typo}`: .*{why}", run.stdout)
        assert box.run("cat", DROP_IN) == drop_in

    typos = ["LimitNOFLIE=9000", "MemoryMax=lots", f"Enviroment=TOKEN={SECRET}"]
    run = fleet.play(trtllmd_unit_settings=[*usual, *typos])
    assert run.returncode != 0 and SECRET not in run.stdout
    assert "would ignore `LimitNOFLIE=9000`, `MemoryMax=lots`, `Enviroment=...`," in run.stdout
    assert box.run("cat", DROP_IN) == drop_in

    files = {"unit.env": "A=1\n"}
    fleet.converge(trtllmd_unit_settings=usual + AWKWARD_SETTINGS, trtllmd_files=files)
    assert box.run("cat", DROP_IN).splitlines() == ["[Service]", *usual, *AWKWARD_SETTINGS]
    assert undisturbed() == before and not box.exists("/run/disturbed")
    assert "trial" not in box.run("sh", "-c", "systemctl --all; ls /run/systemd/system")
    box.run("sh", "-ec", "systemctl restart trtllmd; rm /run/disturbed")
    box.write(DROP_IN, f"{drop_in}\n")
    box.run("systemctl", "daemon-reload")


def test_after_a_power_cut_a_failed_version_fails_the_play_but_a_rollback_does_not(fleet):
    def play(*command):
        idle = fleet.variables["trtllmd_slots"]["idle"] | {"command": command}
        return fleet.play(slots={"idle": idle}, trtllmd_files={"keys": "bob=sk-bob\n"})

    box, stamp = fleet.box, "1470.2027-01-04@10:00:00~"
    others = ["keys.bak", "keys~", f"keys.{stamp}.mine", f"notes.{stamp}"]
    # This is the disk as a play leaves it if the power goes during its reload.
    box.write("/etc/trtllmd/keys", "bob=sk-bob\n")
    box.run("chown", ":trtllmd", "/etc/trtllmd/keys")
    box.run("chmod", "640", "/etc/trtllmd/keys")
    for name in (f"keys.{stamp}", *others):
        box.write(f"/etc/trtllmd/{name}", "eve=sk-revoked\n")
    box.run("sed", "-i.old", 's/"sleep", "infinity"/"false"/', CONFIG)
    box.run("systemctl", "restart", "trtllmd")
    until(lambda: "held out" in (box.slot("idle")["drift"] or ""), "the way back")
    kept = set(box.run("ls", "/etc/trtllmd").split()) - {f"keys.{stamp}", "trtllmd.toml.old"}

    run = play("false")
    assert run.returncode != 0
    assert re.search(r"idle did not come up.*held out.*trtllmctl rollout idle", run.stdout)
    assert set(box.run("ls", "/etc/trtllmd").split()) == kept

    assert play("sleep", "1000d").returncode == 0
    box.run("trtllmctl", "rollback", "idle")
    run = play("sleep", "1000d")
    assert run.returncode == 0 and "changed=0" in run.stdout
    assert "held out" in box.slot("idle")["drift"]
    box.run("rm", *(f"/etc/trtllmd/{name}" for name in others))
    fleet.converge()


def test_a_new_version_and_a_new_slot_restart_no_server(fleet):
    before = fleet.servers()
    assert fleet.running_version() == __version__
    fleet.box.write("/etc/trtllmd/extra.env", "NEAR=the config")
    fleet.adopt(
        trtllmd_wheel=fleet.build("99.0", "99.0"),
        trtllmd_slots=fleet.variables["trtllmd_slots"] | {"new": IDLE | {"env_file": "extra.env"}},
    )
    assert (fleet.running_version(), fleet.servers()) == ("99.0", before)
    assert fleet.box.slot("new")["state"] == "ready"

    fleet.adopt(trtllmd_wheel=fleet.build("99.0+rebuilt", "99.0"))
    assert (fleet.running_version(), fleet.servers()) == ("99.0+rebuilt", before)


def test_code_that_cannot_run_is_taken_back(fleet):
    before = fleet.running_version(), fleet.servers()
    module = "/root/code/trtllmd/process/shim.py"
    fleet.box.write(module, "raise SystemExit('a broken build')")
    wheel = fleet.build("99.1", "99.1")
    fleet.box.run("cp", "/src/trtllmd/process/shim.py", module)
    run = fleet.play(trtllmd_wheel=wheel)
    assert run.returncode != 0 and "a broken build" in run.stdout
    assert (fleet.running_version(), fleet.servers()) == before
    assert fleet.box.run("trtllmctl", "--version") == f"trtllmctl {before[0]}"


def test_a_new_git_revision_restarts_no_server(fleet):
    before = fleet.servers()
    fleet.build("99.2", "99.0")
    fleet.commit("99.2")
    # A password in a URL. pip is told to use no index, so it does not go there.
    index = ["--no-index", f"--index-url=http://user:{SECRET}@127.0.0.1:1/"]
    fleet.adopt(trtllmd_wheel="", trtllmd_git_url="file:///root/code", trtllmd_pip_args=index)
    assert fleet.running_version() == "99.2"
    fleet.commit("99.3")
    assert fleet.converge() > 0
    assert (fleet.running_version(), fleet.servers()) == ("99.3", before)
    assert fleet.converge() == 0


def test_an_uninstall_keeps_the_data_and_a_purge_keeps_nothing(fleet):
    box = fleet.box
    rules = 'do "/etc/needrestart/conf.d/trtllmd.conf"; %rules = %{$nrconf{override_rc}};'
    restarts = 'print map { $rules{$_} } grep { "trtllmd.service" =~ $_ } keys %rules'
    assert box.run("perl", "-e", f"{rules} {restarts}").strip() == "0"
    fleet.converge(trtllmd_state="absent")
    assert box.processes() == [] and box.unit("LoadState") == "not-found"
    assert box.exists(CONFIG) and box.exists("/var/log/trtllmd/t")

    fleet.converge(trtllmd_state="absent", trtllmd_purge=True)
    assert box.run("find", "/etc", "/opt", "/usr", "/var", "/run", "-name", "trtllm*") == ""
    assert box.attempt("grep", "trtllmd", "/etc/passwd", "/etc/group").stdout == ""
    assert fleet.converge(trtllmd_state="absent", trtllmd_purge=True) == 0
