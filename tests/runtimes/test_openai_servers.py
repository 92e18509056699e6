"""vLLM, SGLang and llama.cpp: their command lines, and what `check` refuses."""

import json
from pathlib import Path
from typing import get_args

import pytest

from tests.support.hub import CHECKPOINT, cached
from trtllmd.common.errors import Severity
from trtllmd.config.settings import RuntimeName
from trtllmd.runtimes.openai.servers import SERVERS
from trtllmd.runtimes.openai.sglang import Sglang
from trtllmd.runtimes.openai.vllm import Vllm
from trtllmd.runtimes.spec import Progress
from trtllmd.slot.health.page import read_page
from trtllmd.slot.stand_in import list_path


@pytest.fixture
def bench(bench):
    for name in ("vllm", "python3", "sglang", "llama-server"):
        bench.program(name)
    return bench


def checkpoint(folder, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_every_runtime_has_an_adapter():
    assert {*SERVERS, "triton", "command"} == set(get_args(RuntimeName))


@pytest.mark.parametrize(
    ("runtime", "line"),
    [
        ("vllm", "vllm serve org/name {place} --tensor-parallel-size 2"),
        (
            "sglang",
            "python3 -m sglang.launch_server --model-path org/name {place} --tp-size 2 "
            "--enable-metrics --dist-init-addr 127.0.0.1:32000",
        ),
        ("llama-cpp", "llama-server --hf-repo org/name {place} --metrics"),
    ],
)
def test_a_runtime_and_a_model_are_a_whole_slot(bench, runtime, line):
    spec = bench.spec(runtime=runtime, model="org/name", gpus=2)
    assert " ".join(spec.argv) == line.format(place="--host 127.0.0.1 --port 8000")
    assert json.loads(spec.probes.inference.body) == {
        "model": "org/name",
        "prompt": "Hello",
        "max_tokens": 1,
    }
    assert (spec.probes.progress.path, spec.cuts_requests) == ("/metrics", runtime != "sglang")


@pytest.mark.parametrize(
    ("runtime", "settings", "gpus", "added"),
    [
        ("vllm", {"args": "-tp 4"}, 4, None),
        ("vllm", {"args": "--tensor_parallel_size=2 -dp 2"}, 4, None),
        ("vllm", {"args": "--pipeline-parallel-size 2", "gpus": 8}, 8, "4"),
        ("vllm", {"args": "-tp 2", "gpus": 0}, 0, None),
        ("vllm", {"gpus": 0}, 0, None),
        ("vllm", {"args": "-dp 2 --data-parallel-rank 0", "gpus": 1}, 1, "1"),
        ("vllm", {"args": "-dp 8 -dpl 2 -tp 2"}, 4, None),
        ("vllm", {"args": "--device-ids 1,0 --nnodes 1", "gpus": 2}, 2, "2"),
        ("sglang", {"args": "--tp 2 --dp 2"}, 4, None),
        ("sglang", {"args": "--tp 8 --dp 8 --enable-dp-attention"}, 8, None),
        ("sglang", {"args": "--dp-size 2", "gpus": 4}, 4, "2"),
    ],
)
def test_gpus_and_the_sizes_in_args_complete_each_other(bench, runtime, settings, gpus, added):
    slot = bench.blueprint(runtime=runtime, model="org/name", **settings)
    argv, flag = slot.spec().argv, SERVERS[runtime].SIZE_FLAGS["tp"][0]
    assert (len(slot.assignment.gpus), argv[argv.index(flag) + 1] if flag in argv else None) == (
        gpus,
        added,
    )


def test_vllms_options_file_counts(bench):
    (bench.folder / "v.yaml").write_text(
        "tensor-parallel-size: 2\nserved-model-name: [chat]\napi-key: x\n"
    )
    slot = bench.blueprint(runtime="vllm", model="org/name", args="--config v.yaml")
    assert len(slot.assignment.gpus) == 2
    assert "model" not in json.loads(slot.spec().probes.inference.body)
    assert slot.spec().api_key.yaml_file == str(bench.folder / "v.yaml")


@pytest.mark.parametrize(
    ("runtime", "settings", "cause"),
    [
        ("vllm", {"gpus": 4, "args": "-tp 2"}, "needs 2 GPUs"),
        ("sglang", {"gpus": 4, "args": "--tp 2 --dp 4"}, "x dp 4"),
        ("vllm", {"args": "--port=9"}, "key ports"),
        ("sglang", {"args": "--model-path other"}, "key model"),
        ("llama-cpp", {"args": "-m other.gguf"}, "key model"),
        ("vllm", {"args": "--ssl-keyfile k"}, "plain HTTP"),
        ("vllm", {"args": "--config=/dev/null"}, "Write --config FILE"),
        ("sglang", {"args": "--config=/dev/null"}, "Write --config FILE"),
        ("vllm", {"args": "-n 2 -tp 2", "gpus": 1}, "one node"),
        ("sglang", {"args": "--nnodes 2"}, "one node"),
        ("vllm", {"args": "--grpc"}, "never turn ready"),
        ("vllm", {"args": "--uds /tmp/s"}, "never turn ready"),
        ("vllm", {"args": "--headless"}, "never turn ready"),
        ("sglang", {"args": "--grpc-mode"}, "never turn ready"),
        ("vllm", {"args": "--device-ids GPU-1234"}, "the slot's own GPUs"),
        ("vllm", {"args": "--device-ids 2,3", "gpus": 2}, "the slot's own GPUs"),
        ("sglang", {"args": "--base-gpu-id 1"}, "the slot's own GPUs"),
        ("sglang", {"args": "--gpu-id-step=2"}, "the slot's own GPUs"),
        ("vllm", {"args": ["--max-model-len 4096"]}, "one word"),
    ],
)
def test_contradictions_are_refused(bench, runtime, settings, cause):
    assert cause in bench.refusal(runtime=runtime, model="org/name", **settings).message


@pytest.mark.parametrize("runtime", ["vllm", "sglang", "trtllm-serve"])
@pytest.mark.parametrize(
    "config",
    [
        {"num_attention_heads": 9},
        {"text_config": {"num_attention_heads": 9}},
        {"encoder_attention_heads": 18, "decoder_attention_heads": 9},
    ],
)
def test_heads_must_divide(bench, runtime, config):
    model = checkpoint(bench.folder / "m", **config)
    said = bench.refusal(runtime=runtime, model=model, gpus=2).message
    assert "9 attention heads can't be split 2 ways" in said and "1, 3, 9" in said
    assert bench.problems(runtime=runtime, model=model, gpus=3) == []


def test_a_model_in_the_hubs_cache_is_checked_too(bench):
    files = CHECKPOINT | {"config.json": '{"n_head": 12}'}
    cached(bench.folder / "hf", "org/name", "a" * 40, files)
    env = {"HF_HOME": bench.folder / "hf"}
    assert (
        "12 attention heads"
        in bench.refusal(runtime="vllm", model="org/name", gpus=8, env=env).message
    )


@pytest.mark.parametrize(
    "text", ["", "[]", '{"num_attention_heads": "9"}', '{"text_config": 7}', "[" * 9999]
)
def test_a_config_that_we_cannot_read_is_the_servers_business(bench, text):
    (checkpoint(bench.folder / "m") / "config.json").write_text(text)
    assert bench.problems(runtime="vllm", model=bench.folder / "m", gpus=2) == []


@pytest.mark.parametrize(
    ("runtime", "model", "cause"),
    [
        ("vllm", "./nothing", "does not exist"),
        ("sglang", "models/org/name", "does not exist"),
        ("llama-cpp", "nothing.gguf", "does not exist"),
        ("vllm", "bin", "has no config.json"),
        ("llama-cpp", "bin/vllm", "is not a GGUF file"),
    ],
)
def test_a_missing_model_is_refused(bench, runtime, model, cause):
    problem = bench.refusal(runtime=runtime, model=model)
    assert (problem.key, problem.severity, cause in problem.message) == (
        "slots.a.model",
        Severity.ABSENT,
        True,
    )


def test_clients_ask_for_a_linked_model_by_the_name_in_the_config(bench):
    link = bench.folder / "current"
    link.symlink_to(target := checkpoint(bench.folder / "v2"))
    spec = bench.spec(runtime="vllm", model=link)
    assert (spec.argv[2], spec.argv[-2:]) == (str(target), ("--served-model-name", str(link)))
    assert json.loads(spec.probes.inference.body)["model"] == str(link)


def test_a_gguf_in_the_hubs_cache_keeps_its_name(bench):
    (bench.folder / "blob").write_bytes(b"GGUF")
    (part := bench.folder / "m-00001-of-00002.gguf").symlink_to(bench.folder / "blob")
    assert bench.spec(runtime="llama-cpp", model=part).argv[1:3] == ("--model", str(part))


def test_an_internal_port_moves_only_for_a_pool_that_the_operator_has_chosen(bench):
    slots = {"a": bench.slot(runtime="sglang", model="org/name")}
    bench.node["internal_ports"] = "29600-29999"
    before = bench.layout(slots)
    bench.node["internal_ports"] = "31000-31099"
    assert bench.layout(slots, before).blueprints["a"].assignment.ports["dist"] == 31000
    del bench.node["internal_ports"]
    assert bench.layout(slots, before).blueprints["a"].assignment.ports["dist"] == 29600


def test_internal_ports_lie_outside_the_pool_and_never_move(bench):
    sglang = bench.slot(runtime="sglang", model="org/name")
    before = bench.layout({"a": sglang, "b": sglang})
    after = bench.layout({"b": {**sglang, "extra_ports": ["more"]}}, before)
    assert before.blueprints["b"].assignment.ports == {"http": 8001, "dist": 32001}
    assert after.blueprints["b"].assignment.ports == {"http": 8001, "dist": 32001, "more": 8002}
    bench.node["internal_ports"] = "32000-32000"
    [problem] = (one for one in bench.layout({"a": sglang, "b": sglang}).problems if one.refuses)
    assert "node.internal_ports has no room" in problem.message


def test_the_daemons_own_variables_beat_our_defaults_and_the_slots_beat_both(bench):
    spec = bench.spec(runtime="vllm", model="org/name", env={"VLLM_HOST_IP": "10.0.0.1"})
    env = spec.environment({"NCCL_SOCKET_IFNAME": "ib0", "VLLM_HOST_IP": "x", "TMPDIR": "/theirs"})
    assert [env[name] for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "VLLM_HOST_IP")] == [
        "lo",
        "ib0",
        "10.0.0.1",
    ]
    assert env["TMPDIR"] == spec.env["TMPDIR"]


def test_vllms_real_page_is_read():
    page = (Path(__file__).parents[1] / "data/logs/vllm-metrics.txt").read_text()
    reading = read_page(page, Progress(0, "/metrics", (), names=(Vllm.METRICS,)))
    assert reading.each_step and reading.tokens > 0 and reading.in_flight is not None


@pytest.mark.parametrize(
    ("runtime", "text", "gpus"),
    [
        ("sglang", "tensor-parallel-size: 4", 4),
        ("sglang", "tp_size: 2\ndata-parallel-size: 2", 4),
        ("sglang", "enable-dp-attention: false\ndp-size: 2", 2),
        ("sglang", "enable-dp-attention: true\ndp-size: 2\ntp-size: 2", 2),
        ("vllm", "data-parallel-size: 4\ndata-parallel-size-local: 2", 2),
        ("vllm", "data-parallel-size: 4\ndata-parallel-rank: 0\nheadless: false", 1),
    ],
)
def test_an_options_file_is_read_as_the_server_reads_it(bench, runtime, text, gpus):
    (bench.folder / "o.yaml").write_text(f"{text}\napi-key: sesame-1234\n")
    slot = bench.blueprint(runtime=runtime, model="org/name", args="--config o.yaml")
    assert len(slot.assignment.gpus) == gpus
    assert "sesame" not in slot.model_dump_json()


@pytest.mark.parametrize("text", ["nnodes: 2", "headless: true", "device-ids: GPU-1234"])
def test_what_is_refused_in_args_is_refused_in_the_options_file(bench, text):
    (bench.folder / "o.yaml").write_text(text)
    problem = bench.refusal(runtime="vllm", model="org/name", args="--config o.yaml")
    assert f"--{text.partition(':')[0]}" in problem.message


def test_mistrals_own_format_has_heads_too(bench):
    (model := bench.folder / "m").mkdir()
    (model / "params.json").write_text('{"n_heads": 32, "n_kv_heads": 8}')
    assert "32 attention heads" in bench.refusal(runtime="vllm", model=model, gpus=3).message


@pytest.mark.parametrize("revision", ["v2", "b" * 40])
def test_the_heads_are_those_of_the_revision_that_is_asked_for(bench, revision):
    for name, commit, heads in (("main", "a" * 40, 9), ("v2", "b" * 40, 12)):
        files = CHECKPOINT | {"config.json": f'{{"n_head": {heads}}}'}
        cached(bench.folder / "hf", "org/name", commit, files, name)
    slot = {"runtime": "vllm", "model": "org/name", "env": {"HF_HOME": bench.folder / "hf"}}
    assert bench.problems(**slot, gpus=2, args=["--revision", revision]) == []
    assert "12 attention" in bench.refusal(**slot, gpus=8, args=["--revision", revision]).message


def test_sglangs_attention_groups_split_no_heads_and_take_more_ports(bench):
    model, args = checkpoint(bench.folder / "m", n_head=9), "--attention-data-parallel-size 2"
    slot = bench.blueprint(runtime="sglang", model=model, gpus=2, args=args)
    assert slot.assignment.port_counts["dist"] >= 7


def test_sglangs_language_server_is_not_given_a_diffusion_model(bench):
    (model := bench.folder / "m").mkdir()
    (model / "model_index.json").write_text("{}")
    assert "diffusion" in bench.refusal(runtime="sglang", model=model).message


@pytest.mark.parametrize(
    "lines", [["{} 3"], ['{priority=""} 3', '{priority="1"} 2', '{priority="2"} 1']]
)
def test_sglangs_requests_are_counted_once(lines):
    page = "".join(f"sglang:num_running_reqs{line}\n" for line in lines)
    assert read_page(page, Progress(0, "/metrics", (), names=(Sglang.METRICS,))).running == 3


@pytest.mark.parametrize("flag", ["--api-prefix", "--api_prefix"])
def test_the_gateway_asks_llama_cpp_under_the_prefix_that_its_probes_have(bench, flag):
    spec = bench.spec(runtime="llama-cpp", model="https://localhost/m.gguf", args=[flag, "/llm"])
    assert (spec.probes.ready_path, list_path(spec)) == ("/llm/health", "/llm/v1/models")


def test_a_commands_key_file_may_be_named_after_its_slot(bench):
    spec = bench.spec(command=["server", "--api-key-file", "/keys/{name}"])
    assert spec.api_key.text_file == "/keys/a"


def test_llama_cpp_fits_its_own_layers_and_takes_a_url_and_a_prefix(bench):
    url, env = "https://localhost/m.gguf", {"LLAMA_ARG_API_PREFIX": "/llm"}
    spec = bench.spec(runtime="llama-cpp", model=url, env=env)
    assert spec.argv[1:3] == ("--model-url", url)
    assert "LLAMA_ARG_N_GPU_LAYERS" not in spec.env
    paths = spec.probes.ready_path, spec.probes.inference.path, spec.probes.progress.path
    assert paths == ("/llm/health", "/llm/v1/completions", "/llm/metrics")


@pytest.mark.parametrize(
    ("architecture", "route"),
    [
        ("LlamaForCausalLM", "/v1/completions"),
        ("XLMRobertaModel", "/v1/embeddings"),
        ("BertForSequenceClassification", "/v1/rerank"),
        ("WhisperForConditionalGeneration", "/health_generate"),
    ],
)
def test_the_model_decides_which_probe_is_tried_first(bench, architecture, route):
    model = checkpoint(bench.folder / "m", architectures=[architecture])
    probe = bench.spec(runtime="vllm", model=model).probes.inference
    assert probe.path == route
    assert {form.path for form in probe.forms} == set(Vllm.PROBED_ROUTES)


@pytest.mark.parametrize("cause", ["--disable-log-stats", "GGUF plugin", "needs vLLM 0.36"])
def test_check_says_what_a_choice_costs(bench, cause):
    whisper = checkpoint(bench.folder / "m", architectures=["WhisperForConditionalGeneration"])
    (gguf := bench.folder / "m.gguf").write_bytes(b"GGUF")
    settings = {
        "--disable-log-stats": {"model": "org/name", "args": "--disable-log-stats"},
        "GGUF plugin": {"model": gguf},
        "needs vLLM 0.36": {"model": whisper},
    }
    [note] = bench.problems(runtime="vllm", **settings[cause])
    assert (note.severity, cause in note.message) == (Severity.NOTE, True)


def test_the_default_probes_keep_the_digests_that_c751e94_stored(bench):
    bodies = {
        "/v1/completions": '{"model": "org/name", "prompt": "Hello", "max_tokens": 1}',
        "/v1/embeddings": '{"model": "org/name", "input": "Hello"}',
    }
    stored = {
        f"InferenceProbe(path={path!r}, body={body!r}, expect=None, guessed=True)"
        for path, body in bodies.items()
    }
    for runtime in SERVERS:
        forms = bench.spec(runtime=runtime, model="org/name").probes.inference.forms
        assert stored <= set(map(repr, forms))


@pytest.mark.parametrize(
    "settings",
    [{"args": ["--api-prefix", "/{name}"]}, {"env": {"LLAMA_ARG_API_PREFIX": "/{name}"}}],
)
def test_a_prefix_that_is_named_after_the_slot_is_probed(bench, settings):
    blueprint = bench.blueprint(runtime="llama-cpp", model="org/name", **settings)
    assert blueprint.spec().probes.ready_path == f"/{blueprint.name}/health"
    assert list_path(blueprint.spec()) == f"/{blueprint.name}/v1/models"


@pytest.mark.parametrize(
    ("saved", "found"),
    [
        (b"# ours\nsk-one\n\nsk-two", []),
        (b"# ours\r\n\r\nsk-one", []),
        (b"# ours\r\nsk-one\r\nsk-two\r\n", [(2, Severity.ABSENT)]),
        (b"sk-one \n", [(1, Severity.ABSENT)]),
        ("sk-one".encode("utf-8-sig"), [(1, Severity.ABSENT)]),
        ("sk-one\r\n".encode("utf-16"), [(1, Severity.ABSENT)]),
        (b"sk-one\r\nsk-two", [(1, Severity.WARNING)]),
    ],
)
def test_a_key_that_llama_cpp_would_never_accept_is_reported(bench, saved, found):
    (bench.folder / "keys").write_bytes(saved)
    problems = bench.problems(runtime="llama-cpp", model="org/name", args="--api-key-file keys")
    assert [(problem.line, problem.severity) for problem in problems] == found
    assert all("Windows line end" in str(one) and "sk-one" not in str(one) for one in problems)


def test_an_admin_key_that_sglangs_sleep_would_lack_is_refused(bench):
    (bench.folder / "s.yaml").write_text("admin-api-key: sk-admin\n")
    slot = {"runtime": "sglang", "model": "org/name", "args": "--config s.yaml", "front": 9000}
    assert bench.problems(**slot) == []
    refusal = bench.refusal(**slot, on_demand={"sleep": "server"})
    assert "SGLANG_ADMIN_API_KEY" in refusal.message
