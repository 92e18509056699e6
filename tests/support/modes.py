"""Stand-ins for TensorRT-LLM that use real MPI as it does, and a real wrapper."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.models import samples
from tests.support.triton import DEMO, MODELS, find_mpi
from trtllmd.demo.triton import MODEL

_LLMAPI_CONFIG = """backend: "python"
input [
  { name: "x" data_type: TYPE_FP32 dims: [16] optional: true },
  { name: "text_input" data_type: TYPE_STRING dims: [1] optional: true },
  { name: "sampling_param_max_tokens" data_type: TYPE_INT32 dims: [1] optional: true }
]
output [{ name: "y" data_type: TYPE_FP32 dims: [16] }]
instance_group [{ kind: KIND_CPU count: 1 }]
"""


def model_folder(slot):
    return Path(slot["model_repository"], MODEL)


def add_engine(slot, tp, **parameters):
    """Make the slot's model name an engine, as TensorRT-LLM's does. Returns the engine."""
    engine = samples.engine(Path(slot["model_repository"]).with_name("engine"), tp)
    with (model_folder(slot) / "config.pbtxt").open("a") as config:
        config.write(samples.parameters(gpt_model_path=engine, **parameters))
    return engine


def orchestrator(triton, participant_ids="${participant_ids}", **settings):
    """A TP2 engine whose workers are spawned, or are the ranks that `participant_ids` names."""
    slot = triton.slot(gpus=None, **settings)
    _install(model_folder(slot) / "1")
    add_engine(slot, 2, participant_ids=participant_ids)
    return slot


def llmapi(triton, **settings):
    """TP2. Only auto-complete gives it a batch dimension."""
    slot = triton.slot(gpus=None, **settings)
    _install(model_folder(slot) / "1")
    (model_folder(slot) / "config.pbtxt").write_text(_LLMAPI_CONFIG)
    options = "tensor_parallel_size: 2\ntriton_config: {max_batch_size: 4}\n"
    (model_folder(slot) / "1/model.yaml").write_text(options)
    return slot


def trtllm_serve(node, mpi, **settings):
    folder = node.folder / "bin"
    _install(folder)
    program = folder / "trtllm-serve"
    python = shlex.join([sys.executable, str(folder / "serve.py")])
    program.write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    program.chmod(0o755)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.defpath])
    env = {"PATH": path, "MPI4PY_LIBMPI": str(find_mpi(mpi).library)}
    return {"runtime": "trtllm-serve", "model": "org/name", "env": env, **settings}


def spawned_workers(node, slot):
    return [p for p in node.processes(slot) if "".join(p.cmdline()[-1:]).endswith("workers.py")]


def bubblewrap(*flags):
    if not shutil.which("bwrap"):
        pytest.skip("no bwrap: install Debian's bubblewrap")
    return ["bwrap", "--dev-bind", "/", "/", *map(str, flags)]


def _install(folder):
    shutil.copytree(MODELS / "stand_in", folder, dirs_exist_ok=True)
    shutil.copy(DEMO / "weights.py", folder)
