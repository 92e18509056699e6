"""The demo's sharded model, with ways to misbehave. See `Triton.slot` for the options."""

import json
import os
import threading
import time

import demo_model
import triton_python_backend_utils as triton
from demo_model import WORLD
from gate import wait_at

OPTIONS = json.loads(os.environ["SHARDED_MODEL_OPTIONS"])
BATCH_REFUSAL = "Assertion failed: Expected batch dimension to be 1 for each request for input_ids"


class TritonPythonModel(demo_model.TritonPythonModel):
    worker = None

    def initialize(self, args):
        if OPTIONS["load_gate"]:
            wait_at(OPTIONS["load_gate"])
        if WORLD.rank == OPTIONS["fail_rank"]:
            print(OPTIONS["fail_line"], flush=True)
            if OPTIONS["fail_by"] == "abort":
                WORLD.Abort(1)
            raise RuntimeError("the model did not load")  # Triton then exits 1
        super().initialize(args)

    def follow(self):
        if OPTIONS["workers"] == "block":
            super().follow()
        else:
            self.worker = threading.Thread(target=self.serve_leader, daemon=True)
            self.worker.start()

    def answer(self, request):
        parameters = json.loads(request.parameters())
        batch = triton.get_input_tensor_by_name(request, "x").shape()[0]
        if OPTIONS["refuse_batches"] and batch > 1:
            print(f"[TensorRT-LLM][ERROR] {BATCH_REFUSAL} (utils.cc:383)", flush=True)
            print("1       0x7f3c5c0f1a0e tensorrt_llm::common::throwRuntimeError()", flush=True)
            return triton.InferenceResponse([], error=triton.TritonError(BATCH_REFUSAL))
        if "gate" in parameters:
            wait_at(parameters["gate"])
        done = time.monotonic() + parameters.get("burn_ms", 0) / 1000
        while time.monotonic() < done:
            pass
        return super().answer(request)

    def finalize(self):
        super().finalize()
        if self.worker:
            self.worker.join()
