"""Nodes to plan for, and short ways to ask."""

from tests.support.fake_nvml import INVENTORIES
from trtllmd.allocation.allocate import allocate
from trtllmd.allocation.request import Request
from trtllmd.config.settings import NodeSettings
from trtllmd.gpu.static import static_inventory

TRITON_PORTS = {"http": 1, "grpc": 1, "metrics": 1}


def settings(**keys):
    return NodeSettings(runtime_dir="/run/t", state_dir="/var/t", log_dir="/log/t", **keys)


def load(name):
    return static_inventory(settings(inventory=str(INVENTORIES / f"{name}.json")))


def virtual(count):
    return static_inventory(settings(virtual_gpus=count))


def without(inventory, index):
    """The node after a boot with one card fewer."""
    rest = [gpu for gpu in inventory.gpus if gpu.index != index]
    gpus = tuple(gpu.model_copy(update={"index": at}) for at, gpu in enumerate(rest))
    return inventory.model_copy(update={"gpus": gpus})


def with_card(inventory, index, **fields):
    gpus = list(inventory.gpus)
    gpus[index] = gpus[index].model_copy(update=fields)
    return inventory.model_copy(update={"gpus": tuple(gpus)})


def slot(name, gpus=0, **fields):
    return Request(name, gpus, **{"ports": TRITON_PORTS, **fields})


def plan(inventory, *requests, after=None, cordoned=None, relocate=(), visible=None, **node):
    return allocate(
        requests,
        inventory,
        settings(**node),
        node_id="0a1b2c3d",
        previous=after.assignments if after else {},
        cordoned=cordoned or {},
        relocate=relocate,
        visible=visible,
    )


def indices(allocation):
    return {name: [gpu.index for gpu in got.gpus] for name, got in allocation.assignments.items()}


def refusals(allocation):
    return {problem.slot: problem.message for problem in allocation.problems if problem.refuses}
