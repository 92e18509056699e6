"""Each server is held to its gpu_memory by its own flag."""

import json

import pytest

from trtllmd.common.record import changed

GIB = 2**30


@pytest.fixture
def model(bench):
    """Gives the settings of a slot whose weights take 8 GiB."""
    for name in ("vllm", "python3", "llama-server"):
        bench.program(name)

    def make(runtime, config=None, **settings):
        (folder := bench.folder / "m").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config or {}))
        for name in ("model.safetensors", "pytorch_model.bin", "m.gguf"):
            with open(folder / name, "wb") as file:
                file.write(b"GGUF")
                file.truncate(8 * GIB)
        path = folder / "m.gguf" if runtime == "llama-cpp" else folder
        return {"runtime": runtime, "model": path, "gpu_memory": "20GiB", **settings}

    return make


# Each tells how many GiB the server takes, given its flag's value and the GiB that are free.
TAKES = {
    "vllm": ("--gpu-memory-utilization", lambda share, _: share * 80),
    "sglang": ("--mem-fraction-static", lambda share, free: 0.5 + share * (free - 0.5) + 3),
    "trtllm-serve": (
        "--kv_cache_free_gpu_memory_fraction",
        lambda share, free: 8.5 + share * (free - 8.5) + 3,
    ),
    "llama-cpp": ("--fit-target", lambda left, free: free - left / 1024 + 0.5),
}


@pytest.mark.parametrize("runtime", TAKES)
@pytest.mark.parametrize("free", [80, 25])
def test_it_takes_its_size_whatever_its_neighbours_have(bench, model, runtime, free):
    blueprint, (flag, takes) = bench.blueprint(**model(runtime)), TAKES[runtime]
    assignment = changed(blueprint.assignment, free_memory=free * GIB)
    argv = changed(blueprint, assignment=assignment).spec().argv
    assert 19.9 < takes(float(argv[argv.index(flag) + 1]), free) <= 20


@pytest.mark.parametrize(
    ("runtime", "args"),
    [
        ("vllm", ["--gpu_memory_utilization=0.3"]),
        ("vllm", ["--kv-cache-memory-bytes", "40G"]),
        ("vllm", ["--kv-cache-memory=42949672960"]),  # vLLM's own log suggests this spelling.
        ("vllm", ["--gpu-memory-util", "0.9"]),
        ("sglang", ["--mem-fraction-static", "0.1"]),
        ("sglang", ["--mem-fraction", "0.9"]),
        ("trtllm-serve", ["--free_gpu_memory_fraction", "0.5"]),
        ("llama-cpp", ["-fitt", "512"]),
        ("llama-cpp", ["--fit", "off"]),
    ],
)
def test_args_that_contradict_it_are_refused(bench, model, runtime, args):
    assert "Keep one" in bench.refusal(**model(runtime, args=args)).message


def test_llama_cpps_variables_count_as_its_flags_do(bench, model):
    unfit = model("llama-cpp", env={"LLAMA_ARG_FIT": "off"})
    assert "--fit off" in bench.refusal(**unfit).message
    assert bench.problems(**unfit, args=["--fit", "on"]) == []
    partly = {"LLAMA_ARG_N_GPU_LAYERS": "8", "LLAMA_ARG_PORT": "80", "LLAMA_ARG_FIT_TARGET": "0"}
    assert bench.problems(**model("llama-cpp", gpu_memory="6GiB", env=partly)) == []


def test_a_smaller_share_of_its_own_is_left_to_vllm(bench, model):
    argv = bench.spec(**model("vllm", args=["--gpu-memory-utilization", "0.2"])).argv
    assert argv.count("--gpu-memory-utilization") == 1


def test_a_size_below_the_weights_is_refused_unless_less_of_them_is_loaded(bench, model):
    said = bench.refusal(**model("vllm", gpu_memory="6GiB")).message
    assert "the weights alone take 8 GiB" in said
    for relief in ({"gpus": 2}, {"args": ["--quantization=fp8"]}, {"config": {"dtype": "float32"}}):
        assert bench.problems(**model("vllm", gpu_memory="6GiB", **relief)) == []


def test_the_operator_of_any_other_server_is_told_what_to_set(bench):
    [note] = bench.problems(command=["server"], gpu_memory="6GiB")
    assert not note.refuses and "Set a limit of its own" in note.message


@pytest.mark.parametrize(("args", "warnings"), [([], 1), (["--gpu-memory-utilization=0.3"], 0)])
def test_a_sharer_with_no_limit_is_warned_of(bench, model, args, warnings):
    settings = model("vllm", share_gpus=True, args=args)
    del settings["gpu_memory"]
    found = bench.problems(**settings)
    assert sum("Set gpu_memory instead" in one.message for one in found) == warnings
