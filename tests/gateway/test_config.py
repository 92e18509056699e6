import hashlib
import os
import socket

import pytest

from tests.support.certificates import write_certificate, write_expired_certificate
from trtllmd.config.certificate import date_problem
from trtllmd.doctor.gateway import examine
from trtllmd.plan.client_ports import client_ports
from trtllmd.plan.fronts import front_ports, front_problems

GATEWAY = "[gateway]\nport = 8080\n"
A, B = (f'[slots.{name}]\nruntime = "vllm"\nmodel = "org/m"\n' for name in "ab")
COMMAND = '[slots.c]\nruntime = "command"\ncommand = ["x"]\n'


def problems(config):
    assert config.problems == []
    found = front_problems(config.slots.values(), config.node, files=False)
    return "\n".join(str(config.locate(problem)) for problem in found)


def test_it_offers_openai_style_slots_and_commands_that_ask(load):
    text = f'{A}on_demand = true\nfront.hold = "9s"\naliases = ["x"]\n{B}gateway = false\n{COMMAND}'
    text += COMMAND.replace(".c]", ".d]") + 'gateway = true\n[slots.t]\nmodel_repository = "/m"\n'
    config = load(GATEWAY + text)
    offered = {name: slot.gateway_names for name, slot in config.slots.items() if slot.front}
    assert offered == {"a": ("a", "x"), "d": ("d",)} and problems(config) == ""
    assert front_ports(config.slots.values()) == {8080: "the gateway"}


def test_with_no_gateway_its_keys_do_nothing(load):
    assert load(f'{A}aliases = ["x"]\ngateway = true\n').slots == load(A).slots


def test_its_port_stays_open_in_the_firewall(load):
    assert 443 in client_ports(load("[gateway]\nport = 443\n").node, [])


def test_only_digests_of_the_keys_are_kept(load, tmp_path):
    (tmp_path / "keys").write_text("# the team\nalice='sk-1'\n")
    gateway = load(f'{GATEWAY}address = "::"\nkeys_file = "keys"\n').node.gateway
    assert gateway.key_names == {hashlib.sha256(b"sk-1").hexdigest(): "alice"}
    assert load(f'{GATEWAY}address = "::"\nkeys_file = false\n').node.gateway.key_names is None


@pytest.mark.parametrize(
    ("text", "keys", "says"),
    [
        (f"[gateway]\n{A}on_demand = true", "", "gateway: has no port"),
        (f'{GATEWAY}address = "0.0.0.0"', "", "gateway.address: other hosts could use every"),
        (f"{GATEWAY}keys_file = true", "", "gateway.keys_file: expected text"),
        (f'{GATEWAY}keys_file = "none"', "", "gateway.keys_file: "),
        (f'{GATEWAY}keys_file = "keys"', "a=sk-1\nb=", "entry 2 lacks its name or its key"),
        (f'{GATEWAY}keys_file = "keys"', "sk-1=", "entry 1 lacks its name or its key"),
        (f'{GATEWAY}keys_file = "keys"', "sk-1==", "entry 1 lacks its name or its key"),
        (f'{GATEWAY}keys_file = "keys"', "sk-1=bo", "entry 1 has its key before its name"),
        (f'{GATEWAY}keys_file = "keys"', "a=sk-1 2", "the key of a holds a space"),
        (f'{GATEWAY}keys_file = "keys"', "a=sk-1\nb=sk-1", "a and b have the same key"),
        (f'{GATEWAY}keys_file = "keys"', "a=sk-1\na=sk-2", "keys:2: a is on an earlier line too"),
        (f'{GATEWAY}keys_file = "keys"', "a@b.org=sk-1", "A name holds letters, digits"),
        (f'{GATEWAY}[slots.a]\nruntime = "vlm"\non_demand = true', "", "a.runtime: "),
        (f'{GATEWAY}certificate = "keys"', "sk-1", "needs a certificate and its private key"),
        (f'{GATEWAY}{COMMAND}aliases = ["x"]', "", "Add gateway = true"),
        (f"{GATEWAY}{A}front.grpc_port = 9000", "", "front: has no port"),
        (f"{GATEWAY}{A}aliases = 5", "", "aliases: expected text"),
        (f"{GATEWAY}{A}on_demand = true\naliases = 5", "", "aliases: expected text"),
        (f"{GATEWAY}{A}on_demand = true\ngateway = 5", "", "gateway: expected"),
    ],
)
def test_a_mistake_is_named_once(errors, tmp_path, text, keys, says):
    (tmp_path / "keys").write_text(keys)
    [error] = errors(text)
    assert says in error and "sk-1" not in error


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f'{A}aliases = ["b"]\n{B}', "slots.a.aliases: at the gateway, the name 'b' already"),
        (
            f'{A}aliases = ["x"]\n{B}args = "--served-model-name y x"',
            "slots.b.args: at the gateway",
        ),
        (f"{A}front = 8080", "port 8080 already belongs to the gateway"),
        ("[node]\nmetrics = 8080", "port 8080 already belongs to node.metrics"),
        (f'keys_file = "keys"\n{A}address = "0.0.0.0"', "at 0.0.0.0 with no key"),
        (f'keys_file = "keys"\n{A}front = {{port = 9000, address = "::"}}', "at :: with no key"),
    ],
)
def test_a_clash_or_a_way_round_the_keys_is_found(load, tmp_path, text, says):
    (tmp_path / "keys").touch()
    assert says in problems(load(GATEWAY + text))


@pytest.mark.parametrize(
    ("slot", "is_open"),
    [
        (f'{A}env.VLLM_API_KEY = "k"', False),
        (f'{A}args = "--api-key k"', False),
        (f'{COMMAND}gateway = true\nenv.MY_API_KEY = "k"', False),
        (f'{A}env.WANDB_API_KEY = "k"', True),
        (f'{A.replace("vllm", "sglang")}args = "--admin-api-key k"', True),
        (f'{A.replace("vllm", "sglang")}env.SGLANG_ADMIN_API_KEY = "k"', True),
        (f'{A.replace("vllm", "llama-cpp")}env.LLAMA_ARG_API_KEY = "k"', True),
        (f'{A.replace("vllm", "llama-cpp")}env.LLAMA_ARG_API_KEY_FILE = "k"', False),
        (f'{A}env.VLLM_API_KEY = ""', True),
    ],
)
def test_only_a_key_that_the_server_asks_clients_for_closes_its_port(load, tmp_path, slot, is_open):
    (tmp_path / "keys").touch()
    config = load(f'{GATEWAY}keys_file = "keys"\n{slot}\naddress = "0.0.0.0"')
    assert ("with no key" in problems(config)) == is_open


def test_the_doctor_names_a_stranger_on_the_port_and_keys_that_are_exposed(load, tmp_path):
    def finding(more=""):
        return examine(load(f'[gateway]\nport = {port}\nkeys_file = "keys"\n{more}').node)

    (keys := tmp_path / "keys").touch()
    keys.chmod(0o644)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        assert f"held by pid {os.getpid()}" in finding().detail
    assert "is open to every user" in finding().detail
    keys.chmod(0o640)
    assert "in the clear" in finding('address = "::"').detail
    assert finding().status == "ok"
    write_expired_certificate(tmp_path / "tls.pem")
    assert "has expired" in finding('certificate = "tls.pem"').detail


def test_a_weak_certificate_is_called_so(errors, tmp_path):
    write_certificate(tmp_path / "tls.pem", bits=1024)
    [error] = errors(f'{GATEWAY}certificate = "tls.pem"')
    assert "too weak for TLS" in error and "Join them" not in error


def test_the_certificate_in_use_is_judged_on_a_python_that_lacks_memfd(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    write_expired_certificate(path := tmp_path / "tls.pem")
    assert "has expired" in date_problem(path.read_text())
