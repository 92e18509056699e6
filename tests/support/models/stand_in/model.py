"""Gets its workers as TensorRT-LLM's Triton models do, from the same files and variables."""

import json
import os
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton
import yaml
from tensors import get_input, response

OPTIONS = Path(__file__).with_name("model.yaml")


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(options()["triton_config"]["max_batch_size"])
        return config

    def initialize(self, args):
        given = json.loads(args["model_config"]).get("parameters", {})
        if OPTIONS.exists():
            leave_the_job()
        import workers  # joins MPI, which the process that completes the config must not

        if OPTIONS.exists():
            self.pool = workers.Pool.spawn(options()["tensor_parallel_size"])
            return
        assert os.environ["TRTLLM_ORCHESTRATOR"] == "1"
        world = workers.MPI.COMM_WORLD
        if os.environ["TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES"] == "1":
            assert world.size == 1
            engine = Path(given["gpt_model_path"]["string_value"], "config.json")
            mapping = json.loads(engine.read_text())["pretrained_config"]["mapping"]
            self.pool = workers.Pool.spawn(mapping["tp_size"])
        elif world.rank == 0:
            ranks = given["participant_ids"]["string_value"].split(",")
            self.pool = workers.Pool(world, [int(rank) for rank in ranks])
        else:
            self.pool = None
            workers.serve(world)
            workers.MPI.Finalize()

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        has_x = triton.get_input_tensor_by_name(request, "x")
        rows = get_input(request, "x").tolist() if has_x else [[0] * 16]
        return response("y", np.array([self.pool.product(x) for x in rows], np.float32))

    def finalize(self):
        if self.pool:
            self.pool.close()


def options():
    return yaml.safe_load(OPTIONS.read_text())


def leave_the_job():
    """The LLM API model forgets mpirun, and starts MPI afresh."""
    job = ("OMPI_COMM_", "OMPI_MCA_orte_", "PMIX_SERVER_URI", "PMIX_RANK", "PMIX_NAMESPACE")
    for name in list(os.environ):
        if name.startswith(job):
            del os.environ[name]
