"""Env files, and which values of a config are masked."""

import pytest

from trtllmd.common.redact import MASK
from trtllmd.config.secret_values import redactor_for

SLOT = '[slots.a]\nmodel_repository = "/m"\nenv_file = "vars"\n'


def test_an_env_file_is_read_as_dotenv_and_systemd_write_it(load, tmp_path):
    (tmp_path / "vars").write_text(
        "\ufeff# comment\r\n; comment\n\nexport A=1\nB = two words  # why\nC=a#b\nD=\nE= # none\n"
        "F='$HOME \\n'  # why\n"
        'G="say \\"hi\\"\\n\\q"\nH="two\nlines"\nI=one\\\ntwo\nJ=a=b'
    )
    assert load(SLOT).slots["a"].env_file_values == {
        "A": "1",
        "B": "two words",
        "C": "a#b",
        "D": "",
        "E": "",
        "F": "$HOME \\n",
        "G": 'say "hi"\n\\q',
        "H": "two\nlines",
        "I": "onetwo",
        "J": "a=b",
    }


@pytest.mark.parametrize("line", ["hunter22", 'A="hunter22', "A= 'hunter22", "A='x'hunter22"])
def test_a_bad_env_file_gives_the_lines_number_but_not_its_text(errors, tmp_path, line):
    (tmp_path / "vars").write_text(f"OK=1\n{line}\n")
    [error] = errors(SLOT)
    assert error.startswith("trtllmd.toml:3: slots.a.env_file: vars:2: ")
    assert "hunter22" not in error


def test_a_missing_env_file_matters_only_where_files_are_read(load):
    assert load(SLOT).slots == {}
    assert load(SLOT, files=False).problems == []


@pytest.mark.parametrize(
    "line",
    [
        'env = ["HF_TOKEN=hunter22"]',
        'env."HF_TOKEN=hunter22" = ""',
        'env.HF_TOKEN = ["hunter22"]',
        'args = "--api-key hunter22 | tee"',
        'wrapper = "HF_TOKEN=hunter22 run"',
    ],
)
def test_errors_about_env_and_arguments_do_not_repeat_them(errors, line):
    [error] = errors(f'[slots.a]\nmodel_repository = "/m"\n{line}')
    assert "hunter22" not in error


def test_every_source_of_secrets_is_masked_and_nothing_else(load, tmp_path):
    (tmp_path / "vars").write_text("PLAIN=from-the-file")
    config = load(f"""{SLOT}
        env = {{ HF_TOKEN = "from-env", MAX_TOKENS = "1000000" }}
        args = ["--api-key", "from-args"]
    """)
    environ = {"NGC_KEY": "inherited", "PROXY": "http://me:in-a-url@host", "PATH": "/usr/bin"}
    redact = redactor_for(config.slots.values(), environ)
    shown = redact("from-the-file from-env from-args inherited in-a-url 1000000 /usr/bin")
    assert shown.split() == [MASK] * 5 + ["1000000", "/usr/bin"]


@pytest.mark.parametrize(
    "slot",
    [
        'runtime = "vllm"\nmodel = "org/model"\nargs = "--api-key sk-one-key sk-two-key -O3"',
        'runtime = "command"\ncommand = "vllm serve org/model --api_key sk-one-key sk-two-key"',
        'runtime = "command"\n'
        """command = ["sh", "-c", "vllm serve x --api-key sk-one-key 'sk-two-key'; org/model"]""",
    ],
)
def test_each_of_vllms_keys_is_masked(load, slot):
    redact = redactor_for(load(f"[slots.a]\n{slot}").slots.values(), {})
    assert redact("sk-one-key sk-two-key org/model").split() == [MASK, MASK, "org/model"]


@pytest.mark.parametrize("program", ["vllm serve", "server"])
def test_a_model_that_follows_the_only_key_is_no_secret(load, program):
    slot = f'[slots.a]\nruntime = "command"\ncommand = "{program} --api-key sk-one-key org/model"'
    redact = redactor_for(load(slot).slots.values(), {})
    assert redact("sk-one-key org/model").split() == [MASK, "org/model"]


@pytest.mark.parametrize(
    ("hook", "shown"),
    [
        ('["curl", "-u", "me:hunter22", "http://pager"]', MASK),
        ('["sh", "-c", "curl -fsSu \'me:hunter22\' http://pager"]', MASK),
        ('["/usr/bin/curl", "--user", ":hunter22", "http://pager"]', MASK),
        ('["docker", "run", "-u", "me:hunter22", "pager"]', "hunter22"),
    ],
)
def test_a_password_for_curl_is_masked_and_a_group_is_not(load, hook, shown):
    config = load(f'[slots.a]\nmodel_repository = "/m"\nhooks.on_event = {hook}')
    assert redactor_for(config.slots.values(), {})("hunter22") == shown


def test_a_secret_with_a_placeholder_is_masked_as_each_replica_gets_it(load):
    config = load("""[slots.server]
        model_repository = "/m"
        replicas = 2
        env = { API_KEY = "sk-hunter22-{name}", CACHE_KEY = "{name}" }
    """)
    redact = redactor_for(config.slots.values(), {})
    assert redact("sk-hunter22-server-2 server-2") == f"{MASK} server-2"


def test_a_header_is_masked_whole_but_for_its_scheme(load):
    headers = '{ Cookie = "id=hunter22; theme=dark", Authorization = "Basic aHVudGVy" }'
    config = load(f'[slots.a]\nmodel_repository = "/m"\nhealth.headers = {headers}')
    redact = redactor_for(config.slots.values(), {})
    assert redact("id=hunter22; theme=dark Basic aHVudGVy") == f"{MASK} Basic {MASK}"
