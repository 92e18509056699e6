"""Slots that run NVIDIA's real tritonserver, and NVIDIA's client to query them."""

import functools
import glob
import json
import random
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support.daemon import merged
from tests.support.waiting import PATIENCE
from trtllmd.demo import triton as demo
from trtllmd.demo.triton import MODEL
from trtllmd.demo.weights import SIZE, product

MODELS = Path(__file__).parent / "models"
DEMO = Path(demo.__file__).parent
INFERENCE = demo.inference_probe()  # every `Triton.slot` has it as its health.inference


@functools.cache
def find_mpi(major):
    """Open MPI 5 is the demo extra's, and 4 the system's. Skips the test if it is missing."""
    if major == 5:
        try:
            return demo.find_mpi()
        except demo.DemoError as error:
            pytest.skip(str(error))
    mpirun, libraries = Path("/usr/bin/mpirun"), glob.glob("/usr/lib/*/libmpi.so.40")
    if mpirun.exists() and libraries:
        version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
        if re.search(rf"\) {major}\.", version):
            return demo.Mpi(mpirun, Path(libraries[0]))
    pytest.skip(f"no Open MPI {major} in /usr/bin: install Debian's openmpi-bin")


class Triton:
    """Makes the settings of slots. Each gets a model repository of its own, below `folder`."""

    def __init__(self, folder, mpi):
        self.folder, self.mpi = folder, mpi
        self.made = 0

    def slot(
        self,
        *,
        workers="block",
        load_gate=None,
        fail_rank=None,
        fail_by="abort",
        fail_line="this rank was told to fail",
        refuse_batches=False,
        stream=False,
        **settings,
    ):
        """Two ranks, unless `settings`, which are merged in, say otherwise.

        workers: ranks above 0 "block" in model load, or "return" from it.
        load_gate: every rank waits at this Gate before it loads.
        fail_rank: at load it prints `fail_line`, then calls MPI_Abort, or with "exit" exits 1.
        refuse_batches: refuse a batch above 1 in the words of TensorRT-LLM before 0.12.
        stream: rank 0 also serves the decoupled model that `stream_http` and `stream_grpc` ask.
        """
        self.made += 1
        try:
            base = demo.slot_settings(self.folder / f"triton-{self.made}", self.mpi)
        except demo.DemoError as error:
            pytest.skip(str(error))
        repository = Path(base["model_repository"])
        version = repository / MODEL / "1"
        (version / "model.py").rename(version / "demo_model.py")
        _install(MODEL, repository)
        if stream:
            _install("stream", repository)
            base["worker_models"] = [MODEL]
        options = {
            "workers": workers,
            "load_gate": load_gate and str(load_gate),
            "fail_rank": fail_rank,
            "fail_by": fail_by,
            "fail_line": fail_line,
            "refuse_batches": refuse_batches,
        }
        base["env"]["SHARDED_MODEL_OPTIONS"] = json.dumps(options)
        base["args"] += settings.pop("args", [])
        return merged({**base, "gpus": 2}, settings)


def _install(model, repository):
    version = repository / model / "1"
    version.mkdir(parents=True, exist_ok=True)
    shutil.copy(MODELS / model / "model.py", version)
    shutil.copy(MODELS / "gate.py", version)
    shutil.copy(DEMO / "tensors.py", version)
    for config in (MODELS / model).glob("config.pbtxt"):
        shutil.copy(config, version.parent)


def check_http(slot, *, batch=1, **parameters):
    """Assert that `slot`, an entry of the status, multiplies correctly.

    gate=Gate holds the request inside the model; burn_ms=N makes it use that much CPU time.
    """
    http = pytest.importorskip("tritonclient.http")
    with http.InferenceServerClient(_address(slot, "http"), network_timeout=PATIENCE) as client:
        _check(http, client, batch, parameters)


def check_grpc(slot, *, batch=1, **parameters):
    with _grpc_client(slot) as client:
        grpc = pytest.importorskip("tritonclient.grpc")
        _check(grpc, client, batch, parameters, client_timeout=PATIENCE)


def check(slot):
    check_http(slot)
    check_grpc(slot)


def stream_http(slot, count, **parameters):
    """The tokens of a stream: 0 to count-1 if it was whole. gate=Gate holds it after the first."""
    url = f"http://{_address(slot, 'http')}/v2/models/stream/generate_stream"
    body = json.dumps({"count": count, "parameters": _plain(parameters)}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body, PATIENCE) as reply:
        return [json.loads(line[5:])["token"] for line in reply if line.startswith(b"data:")]


def stream_grpc(slot, count, **parameters):
    grpc = pytest.importorskip("tritonclient.grpc")
    tokens = []

    def on_reply(result, error):
        tokens.append(error or int(result.as_numpy("token")[0]))

    with _grpc_client(slot) as client:
        client.start_stream(on_reply, stream_timeout=PATIENCE)
        inputs = [_tensor(grpc, "count", [count], "INT32", "int32")]
        client.async_stream_infer("stream", inputs, parameters=_plain(parameters))
        client.stop_stream()  # waits for the replies
    return tokens


def _check(protocol, client, batch, parameters, **options):
    # Nothing is 0, so that every rank's share shows in the answer.
    x = [[random.randint(1, 99) for _ in range(SIZE)] for _ in range(batch)]
    inputs = [_tensor(protocol, "x", x, "FP32", "float32")]
    reply = client.infer(MODEL, inputs, parameters=_plain(parameters), **options)
    assert reply.as_numpy("y").tolist() == [product(row) for row in x]


def _tensor(protocol, name, values, datatype, dtype):
    array = pytest.importorskip("numpy").array(values, dtype)
    return protocol.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def _grpc_client(slot):
    # A shared subchannel would remember a refusal from before the slot's restart.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    grpc = pytest.importorskip("tritonclient.grpc")
    return grpc.InferenceServerClient(_address(slot, "grpc"), channel_args=options)


def _address(slot, port):
    return f"127.0.0.1:{slot['ports'][port]}"


def _plain(parameters):
    return {
        key: value if isinstance(value, int) else str(value) for key, value in parameters.items()
    }
