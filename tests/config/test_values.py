"""Each key takes the spellings that people use, and says what is wrong with the others."""

import subprocess
import sys
from operator import attrgetter

import pytest

from trtllmd.config.settings import NodeSettings, SlotSettings

SLOT = '[slots.a]\nmodel_repository = "/m"\n'
UUID = "GPU-8f6c1a2e-0b1d-4c3e-9a7f-1234567890ab"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpus = 2", 2),
        ("gpus = []", 0),
        ('gpus = "0,1"', (0, 1)),
        ('gpus = "0-3"', (0, 1, 2, 3)),
        ('gpus = [5, "4", "0-1"]', (5, 4, 0, 1)),
        (f'gpus = "{UUID.upper()}, 3"', (UUID, 3)),
        ('ports = { http = "8000" }', {"http": 8000}),
        ('runtime = "Triton"', "triton"),
        ('restart.policy = "On_Failure"', "on-failure"),
        ('start_timeout = "1h30m"', 5400),
        ('memory_max = "2G"', 2**31),
        ('autostart = "No"', False),
        ('address = "localhost"', "127.0.0.1"),
        ('address = "[::0001]"', "::1"),
        ('cpus = "4,0-1"', (0, 1, 4)),
        ('worker_models = "a, b"', ("a", "b")),
        ('health.path = "ready"', "/ready"),
        ('health.inference.body = { text = "é", top_p = 0.50 }', '{"text": "é", "top_p": 0.5}'),
        ('extra_ports = ["nccl", "side"]', {"nccl": 1, "side": 1}),
        ("extra_ports = { workers = 8 }", {"workers": 8}),
        ("env = { A = 1, B = true, C = 24.10 }", {"A": "1", "B": "true", "C": "24.10"}),
        ("args = \"--a\u00a0'b\u00a0c'\"", ("--a", "b\u00a0c")),
        ('args = ["--threads", 8]', ("--threads", "8")),
        ("""args = "--a 'b | c' d#e" """, ("--a", "b | c", "d#e")),
        ("args = '''\n--a \\\n  b\n'''", ("--a", "b")),
    ],
)
def test_a_slot_key_is_normalised(load, line, expected):
    config = load(SLOT + line)
    assert config.problems == []
    slot = config.slots["a"]
    assert attrgetter(line.split()[0])(slot) == expected
    assert SlotSettings.model_validate_json(slot.model_dump_json()) == slot


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('ports = "9000 - 9100"', (9000, 9100)),
        ("ports = [9000, 9100]", (9000, 9100)),
        ("metrics = 9400", ("127.0.0.1", 9400)),
        ('metrics = ":9400"', ("0.0.0.0", 9400)),
        ('metrics = "[::1]:9400"', ("::1", 9400)),
        ('reserved_gpus = "7"', (7,)),
        ('mpirun = "mpirun.openmpi"', "mpirun.openmpi"),
    ],
)
def test_a_node_key_is_normalised(load, line, expected):
    node = load(f"[node]\n{line}").node
    assert getattr(node, line.split()[0]) == expected
    assert NodeSettings.model_validate_json(node.model_dump_json()) == node


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ('gpus = "2"', "Write gpus = 2 for that many GPUs, or gpus = [2] for GPU 2."),
        ("gpus = [0, 0]", "names GPU 0 twice"),
        ('gpus = "all"', '"all" is not a GPU'),
        ('gpus = ""', "names no GPU"),
        ("gpus = true", "whole number"),
        ("gpus = -1", "whole number"),
        ("ranks = 1.5", "whole number"),
        ("cpus = 8", 'a range such as "0-7"'),
        ("ports = 8000", "must be a table, such as { http"),
        ("ports.http = 70000", "from 1 to 65535"),
        ("ports.htp = 8000", "Did you mean http?"),
        ("ports = { http = 1, grpc = 1 }", "1 is already the http port"),
        ('extra_ports = ["http"]', "can't name an extra port"),
        ('mode = "leeder"', "Did you mean leader?"),
        ('address = "0.0.0.0:80"', "is not an IP address"),
        ("start_timeout = inf", "out of range"),
        ("health.interval = 0", "too small"),
        ("memory_max = 64", "too small"),
        ('health.path = "http://host/x"', "takes only the path"),
        ("health.inference.body = { t = nan }", "can't be sent as JSON"),
        ('restart = { backoff = "1m", backoff_max = 5 }', "is less than restart.backoff"),
        ('args = "a | b"', '["sh", "-c", "..."]'),
        ('args = "--a \u201cb c\u201d"', "curly quotes"),
        ('args = "a 2>log"', "> means something only to a shell"),
        ('args = "--home $HOME"', "$ means something only to a shell"),
        ('args = "\'a"', "never closed"),
        ('args = ["a\\u0000"]', "NUL"),
        ('wrapper = "A=1 run"', "Write env.A"),
        ("env.A = nan", "not an ordinary number"),
        ("env.A = [1]", "expected text, not a list"),
        ('env."A B" = 1', "is not a variable's name"),
        ('workdir = "$HOME/x"', "variables are not expanded"),
        ('workdir = "~no-such-user/x"', "nobody's home"),
        ('workdir = "C:\\temp"', "control character"),
        ("gpu = 1", "unknown key. Did you mean gpus?"),
        ("world_size = 1", "Did you mean ranks?"),
        ("max_failures = 1", "Did you mean restart.max_failures?"),
        ("log_dir = 1", "It belongs under [node]."),
        ('name = "b"', "unknown key"),
        ("env_file_values = {}", "unknown key"),
    ],
)
def test_a_bad_slot_value_gets_one_located_error(load, errors, line, says):
    [error] = errors(SLOT + line)
    assert error.startswith("trtllmd.toml:3: slots.a.")
    assert says in error
    assert load(SLOT + line).slots == {}


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        ('ports = "9000-8000"', "rising range"),
        ('metrics = "localhost"', "host:port"),
        ("reserved_gpus = 2", "takes a list"),
        ('inventory = "i.json"\nvirtual_gpus = 2', "can't be used with virtual_gpus"),
        ("hardware_xids = [43]\napplication_xids = [43]", "XID 43 is in application_xids too"),
    ],
)
def test_a_bad_node_value_gets_one_located_error(errors, lines, says):
    [error] = errors(f"[node]\n{lines}")
    assert error.startswith("trtllmd.toml:2: node.")
    assert says in error


def test_an_xid_put_in_one_list_leaves_the_other(load):
    assert load("node.hardware_xids = [94]").node.application_xids == (13, 31, 43, 45, 68)


def test_a_plain_value_can_stand_for_a_table(load):
    slot = load(SLOT + 'health.inference = false\nrestart = "never"').slots["a"]
    assert (slot.health.inference.enabled, slot.restart.policy) == (False, "never")


def test_a_long_backoff_is_not_capped_by_the_default_maximum(load):
    assert load(SLOT + 'restart.backoff = "10m"').slots["a"].restart.backoff_max == 600


def test_only_retry_after_turns_retries_off(load):
    assert load(SLOT + "restart.max_failures = 2").slots["a"].restart.retry_after == 300
    assert load(SLOT + "restart.retry_after = false").slots["a"].restart.retry_after is None


def test_paths_are_absolute_and_keep_their_links(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "modèle v1").symlink_to("/elsewhere")
    slot = load("""
        [slots.a]
        model_repository = "./modèle v1/"
        executable = "bin/tritonserver"
        wrapper = "~/wrap ./argument"
        hooks.post_stop = ["./tidy"]
        hooks.on_event = ["logger"]
    """).slots["a"]
    assert slot.model_repository == f"{tmp_path}/modèle v1"
    assert slot.executable == f"{tmp_path}/bin/tritonserver"
    assert slot.wrapper == ("/home/me/wrap", "./argument")
    assert (slot.hooks.post_stop, slot.hooks.on_event) == ((f"{tmp_path}/tidy",), ("logger",))
    assert slot.workdir == str(tmp_path)


def test_text_that_the_locale_cannot_pass_on_is_refused(tmp_path):
    (tmp_path / "c.toml").write_bytes('slots.a.model_repository = "/é"'.encode())
    code = "from trtllmd.config.load import load_config; print(*load_config('c.toml').problems)"
    env = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env)
    assert b"Set LC_ALL=C.UTF-8" in shown


def test_a_url_stays_a_url(load):
    assert load('slots.a.model_repository = "s3://b/m"').slots["a"].model_repository == "s3://b/m"


def test_a_model_is_a_hub_id_unless_it_exists_beside_the_file(load, tmp_path):
    text = 'slots.a = { runtime = "trtllm-serve", model = "org/name" }'
    assert load(text).slots["a"].model == "org/name"
    (tmp_path / "org/name").mkdir(parents=True)
    assert load(text).slots["a"].model == f"{tmp_path}/org/name"
