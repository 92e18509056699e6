"""Real llama.cpp, vLLM and SGLang on the CPU, and the host's vLLM and SGLang on its first GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.llm.client import KEY
from tests.llm.random_llama import write_model
from tests.support.downloads import built, cache, installed
from tests.support.programs import program

__all__ = ["cache", "installed"]
HERE = Path(__file__).parent
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LLAMA_BUILD, VLLM, SGLANG = 9222, "0.33.0", "1.0.1"
SGLANG_NEEDS = "distro easydict gguf IPython meteorjson pynvml python-dateutil scipy soundfile"
SGLANG_NEEDS += " xxhash zstandard"
ON_A_CPU = {
    "OMP_NUM_THREADS": 1,
    "TORCHDYNAMO_DISABLE": 1,
    "PYTHONDONTWRITEBYTECODE": "",  # Or else each start compiles all its imports again.
}


def run(*argv):
    subprocess.run(argv, check=True, env=os.environ | {"HF_HUB_OFFLINE": "0"})


@pytest.fixture(scope="session")
def tools(installed):
    return installed("gguf", "gguf", "huggingface_hub", "safetensors") / "bin"


@pytest.fixture(scope="session")
def download(cache, tools):
    def fetch(model):
        wanted = [
            word for end in ("json", "txt", "safetensors") for word in ("--include", f"*.{end}")
        ]
        return built(
            cache / model.partition("/")[2],
            lambda folder: run(tools / "hf", "download", model, "--local-dir", folder, *wanted),
        )

    return fetch


@pytest.fixture(scope="session")
def llama(cache, tools, download):
    def build(folder):
        package = f"llama.cpp={LLAMA_BUILD}=cpu*"
        run(
            program("micromamba"),
            "create",
            "-qy",
            "-p",
            folder / "env",
            "-c",
            "conda-forge",
            package,
        )
        unquantized = folder / "f16.gguf"
        run(tools / "python", HERE / "to_gguf.py", download(SMOL), unquantized)
        # Quantized, it generates three times as fast.
        run(folder / "env/bin/llama-quantize", unquantized, folder / "smol.gguf", "q8_0")
        unquantized.unlink()

    folder = built(cache / f"llama-{LLAMA_BUILD}-q8", build)
    return {
        "runtime": "llama-cpp",
        "model": folder / "smol.gguf",
        "executable": folder / "env/bin/llama-server",
        "args": ["--threads", "1", "--parallel", "1", "--ctx-size", "1024"],
        "env": {"LLAMA_API_KEY": KEY},
        "gpus": 0,
    }


def _vllm_programs(cache):
    def build(folder):
        program("micromamba")
        run("bash", HERE / "build_vllm.sh", folder)

    return built(cache / f"vllm-{VLLM}", build) / "env/bin"


def _vllm(cache, model, ranks):
    small = "--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 1"
    env = {
        "VLLM_API_KEY": KEY,
        "VLLM_CPU_KVCACHE_SPACE": 1,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_NO_USAGE_STATS": 1,
        **ON_A_CPU,
    }
    return {
        "runtime": "vllm",
        "model": model,
        "executable": _vllm_programs(cache) / "vllm",
        "args": [*small.split(), "--no-enable-prefix-caching", "--no-enable-chunked-prefill"],
        "env": env,
        "gpus": ranks,  # virtual ones, from which it gets its tensor parallel size
    }


@pytest.fixture(scope="session")
def vllm_tp1(cache, download):
    return _vllm(cache, download(SMOL), 1)


@pytest.fixture(scope="session")
def vllm_tp2(cache, download):
    return _vllm(cache, download(GPT2), 2)  # SmolLM2's 9 heads don't divide


def _on_a_gpu(node, folder, runtime):
    if not (shutil.which("nvidia-smi") and shutil.which(runtime)):
        pytest.skip(f"needs an idle NVIDIA GPU with 24 GB, and {runtime} on the PATH")
    node.settings["virtual_gpus"] = None
    # No server reads this empty file. Its size tells trtllmd what a sleep will cost the host.
    with (folder / "pytorch_model.bin").open("wb") as weights:
        weights.truncate(14 * 2**30)
    return {"runtime": runtime, "executable": runtime, "model": write_model(folder)}


@pytest.fixture
def vllm_gpu(node, tmp_path):
    return _on_a_gpu(node, tmp_path, "vllm") | {
        "args": ["--load-format=dummy", "--max-num-seqs=1"],
        "env": {"VLLM_API_KEY": KEY, "VLLM_NO_USAGE_STATS": 1},
    }


@pytest.fixture
def sglang_gpu(node, tmp_path):
    args = ["--load-format=dummy", "--max-running-requests=1", "--api-key", KEY]
    return _on_a_gpu(node, tmp_path, "sglang") | {"args": args, "env": {}}


@pytest.fixture(params=[EMBEDDER, RERANKER], ids=["embedder", "reranker"])
def vllm_pooling(request, node, cache, download):
    node.defaults = {}
    slot = _vllm(cache, download(request.param), 1)
    return slot | {"args": ["--dtype=float32", "--enforce-eager"]}


@pytest.fixture(scope="session")
def sglang(cache, download):
    def build(folder):  # on top of vLLM, whose CPU operators it borrows
        base = _vllm_programs(cache).parent
        run(base / "bin/python", "-m", "venv", folder)
        site = "lib/python3.11/site-packages"
        (folder / site / "vllm.pth").write_text(str(base / site))
        install = folder / "bin/pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"
        run(*install, "--no-deps", f"sglang=={SGLANG}", "torchvision==0.28.0")
        run(*install, *SGLANG_NEEDS.split())

    small = "--device cpu --attention-backend torch_native --dtype float32 --max-total-tokens 2048"
    small += " --disable-overlap-schedule --max-running-requests 1"
    return {
        "runtime": "sglang",
        "model": download(SMOL),
        "executable": built(cache / f"sglang-{SGLANG}-{VLLM}", build) / "bin/python",
        "args": [*small.split(), "--api-key", KEY],
        "env": {"PYTHONPATH": HERE / "no_kernels", **ON_A_CPU},
        "gpus": 0,
    }


@pytest.fixture(
    params=[
        pytest.param("llama", marks=pytest.mark.llama),
        pytest.param("vllm_tp1", marks=pytest.mark.extra),
        pytest.param("vllm_tp2", marks=pytest.mark.extra),
        pytest.param("vllm_gpu", marks=pytest.mark.gpu),
        pytest.param("sglang", marks=pytest.mark.extra),
        pytest.param("sglang_gpu", marks=pytest.mark.gpu),
    ]
)
def llm(request, node):
    """A slot with an API key, on default health settings."""
    node.defaults = {"restart": "on-failure", "stop_timeout": "5m"}
    return request.getfixturevalue(request.param)
