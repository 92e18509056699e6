import re
from pathlib import Path

import pytest

from trtllmd.common.errors import ConfigError
from trtllmd.importer.translate import translate

DATA = Path(__file__).parents[1] / "data/imports"


def test_a_compose_file_gives_a_slot_for_each_server(read):
    result = read((DATA / "compose.yaml").read_text())
    assert list(result.slots) == ["chat", "embed"]
    assert result.slots["chat"] == {
        "runtime": "vllm",
        "model": "/models/chat",
        "gpus": [2, 3],
        "ports": {"http": 8100},
        "address": "0.0.0.0",
        "args": ["--tensor-parallel-size", "2", "--chat-template", '{{ "$1" }}'],
        "container": {
            "image": "vllm/vllm-openai:v0.11.0",
            "mounts": ["./models:/models:ro"],
            "args": ["--ulimit=memlock=-1", "--mount=type=volume,source=llm_cache,target=/cache"],
        },
        "env": {"NCCL_DEBUG": "WARN"},
    }
    embed = result.slots["embed"]
    assert (embed["ports"], embed.get("address")) == ({"http": 8200}, None)
    assert embed["container"]["mounts"] == ["/srv/repo:/repo"]
    assert "in:29: note: this launch made no slot: it needs the same port" in result.notes
    assert "in:44: note: the container `web` starts no server" in result.notes


def test_a_service_with_a_profile_does_not_start_by_itself(read):
    result = read("services: {a: {build: ., profiles: [x], command: vllm serve $M}}")
    assert result.slot["autostart"] is False
    assert result.blanks == ["container", "model"]


def test_a_unit_is_read_by_systemds_rules(read):
    result = read((DATA / "llama.service").read_text())
    assert result.slot == {
        "runtime": "llama-cpp",
        "model": "~/a.gguf",
        "gpus": [1],
        "ports": {"http": 8081},
        "executable": "/opt/llama/llama-server",
        "args": ["-c", "4096", "--alias", "a 100% model"],
        "workdir": "/opt/llama",
        "memory_max": "32G",
        "env_file": "/etc/llama.env",
        "env": {"MORE": "-c 4096", "PORT": "8081"},
    }
    assert "in:11: note: not translated: User." in result.notes


def test_a_unit_may_run_a_container_from_a_shell(read):
    slot = read(
        "[Service]\nExecStart=old\nExecStart=\n"
        "ExecStart=/bin/sh -c 'P=81; exec docker run --gpus 1 -p $$P:8000 vllm/vllm-openai m'"
    ).slot
    assert (slot["container"], slot["ports"]) == ("vllm/vllm-openai", {"http": 81})


def test_a_dockerfile_that_adds_no_file_needs_no_build(read):
    slot = read((DATA / "vllm.Dockerfile").read_text()).slot
    assert slot["container"] == "vllm/vllm-openai:v0.11.0"
    assert (slot["model"], slot["ports"]) == ("org/m", {"http": 8080})


def test_an_image_that_must_be_built_is_a_blank(read):
    result = read(
        "FROM example/triton\nENV A b\nWORKDIR /srv\nRUN <<END\nCMD wrong\nEND\n"
        'ENTRYPOINT ["python3", "launch_triton_server.py"]\nCMD ["--model_repo=repo"]'
    )
    assert result.blanks == ["container.image"]
    assert result.slot["model_repository"] == "/srv/repo"
    assert "env" not in result.slot


def test_an_entry_point_clears_the_command_of_an_earlier_stage(read):
    result = read('FROM a AS b\nCMD ["bash"]\nFROM b\nENTRYPOINT ["vllm", "serve"]')
    assert result.blanks == ["model"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("services:\n  a:\n    image: [x\n", "in:4: note: this is not valid YAML"),
        ("services:\n  a:\n    command: x 'y\n", "in:3: note: a quote is never closed"),
        ('FROM a\nCMD ["/start.sh"]', "`start.sh` is another script, and is not read"),
    ],
)
def test_a_file_that_gives_no_slot_says_why(read, text, says):
    assert says in read(text).notes


SERVE = "vllm serve org/m"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"[Unit]\n[Container]\nImage=a\nExec={SERVE}", "a Quadlet file"),
        (f"kind: Pod\napiVersion: v1\ncommand: {SERVE}", "a Kubernetes manifest"),
        (f"{{{{- if .Values.on }}}}\napiVersion: v1\nargs: {SERVE}", "a Kubernetes manifest"),
        (f"- hosts: all\n  tasks:\n    - shell: {SERVE}", "a YAML file"),
        (f"# a task\nname: chat\nrun: |\n  {SERVE}", "a YAML file"),
        (f'{{\n "apps": [{{"script": "{SERVE}"}}]}}', "a JSON file"),
        (f"[program:chat]\ncommand={SERVE}", "a supervisord config"),
        ('[slots.a]\nmodel = "m"', "a trtllmd config"),
        (f'app = "a"\n[processes]\nweb = "{SERVE}"', "a TOML or INI file"),
        (f"MODEL := m\nserve:\n\t{SERVE}", "a Makefile"),
        (f"import os\nos.system('{SERVE}')", "a Python program"),
        (f"from os import system\nsystem('{SERVE}')", "a Python program"),
        (f"#!/usr/bin/env python3\nrun('{SERVE}')", "a script for python"),
        ("FROM ./m.gguf\nPARAMETER temperature 1", "an Ollama Modelfile"),
        (f'job "chat" {{\n command = "{SERVE}"\n}}', "a Nomad or Terraform file"),
        (f"<?xml?>\n<string>{SERVE}</string>", "an XML or HTML file"),
        (f'{{ pkgs, ... }}:\n{{ script = "{SERVE}"; }}', "a Nix expression"),
        (f"@echo off\n{SERVE}", "a Windows batch file"),
        (f'$env:A = "1"\n{SERVE}', "a PowerShell script"),
    ],
    ids=lambda value: value[:20],
)
def test_another_format_is_named_and_not_read_as_a_script(text, name):
    with pytest.raises(ConfigError, match=f"^in: looks like {name}"):
        translate(text, "in")


@pytest.mark.parametrize(
    "text",
    [
        f"nano a.service\n\n[Unit]\n[Service]\nExecStart={SERVE}",
        f"cat Dockerfile\nFROM vllm/vllm-openai\nENTRYPOINT {SERVE}",
        f"cat >a <<EOF\n[Service]\nExecStart=vllm serve other\nEOF\n{SERVE}",
        f"#!/bin/sh\necho '\nservices:\n[Container]\n'\n{SERVE}",
        f'[ "$A" = "b" ] && exit\n{SERVE}',
        '{\n"vllm" serve org/m\n}',
        f"  [Service]\n  ExecStart={SERVE}",
    ],
    ids=lambda text: text[:20],
)
def test_a_stray_line_or_a_quoted_file_does_not_change_the_format(read, text):
    assert read(text).slot["model"] == "org/m"


def test_a_command_that_could_not_have_run_is_corrected_and_is_not_complete(read):
    service = "services: {a: {image: vllm/vllm-openai, ports: ['81:82'], command: [%s]}}"
    for command, says in {
        "vllm, serve, org/m, --port, '82'": "repeats the image's entry point, `vllm serve`",
        "org/m, --port 82": "--port and its value are one word",
    }.items():
        result = read(service % command)
        assert (result.slot["model"], result.slot["ports"]) == ("org/m", {"http": 81})
        assert "args" not in result.slot and says in result.notes
        assert not translate(service % command, "in").complete


def test_the_manuals_example_is_what_import_prints():
    manual = (DATA.parents[2] / "docs/import.md").read_text()
    found = re.search(r"\$ echo '(.*?)' \| trtllmd import -\n(.*?)```", manual, re.DOTALL)
    assert translate(found[1], "-").toml == found[2]
