"""A daemon on the fake NVML: eight cards in NVLink pairs, 0-3 and 4-7 on a socket each."""

import contextlib
import subprocess

import pytest

from tests.support import server
from tests.support.fake_nvml import FakeNvml
from tests.support.waiting import until


def plug_in(node, inventory="pcie-pairs"):
    fake = FakeNvml(node.folder / "nvml", inventory)
    node.settings["virtual_gpus"] = None
    node.env.update(fake.env)
    return fake


@pytest.fixture
def nvml(node):
    return plug_in(node)


@pytest.fixture
def stranger(nvml):
    """Starts a `sleep` that has a card's device file open, and that NVML lists there."""
    with contextlib.ExitStack() as stack:

        def start(gpu):
            with nvml.device(gpu).open() as device:
                process = stack.enter_context(subprocess.Popen(["sleep", "600"], stdin=device))
            stack.callback(process.kill)
            nvml.run_on(gpu, process.pid, memory=3 << 30)
            return process

        yield start


def cuda_slot(nvml, *flags, **settings):
    """A server that has a device file open, as one that uses CUDA has."""
    wrapper = ["sh", "-c", f'exec "$@" 9<{nvml.device(0)}', "sh"]
    return server.slot(*flags, wrapper=wrapper, **settings)


def indices(slot):
    return [gpu["index"] for gpu in slot["gpus"]]


def visible_devices(node, name):
    return node.ask(name, "/info").json["env"]["CUDA_VISIBLE_DEVICES"]


def cards(node):
    return node.api("GET", "/v1/gpus").json["gpus"]


def wait_card(node, index, condition, what):
    return until(lambda: condition(card := cards(node)[index]) and card, f"{what} of GPU {index}")


def wait_reason(node, name, text):
    def found(slot):
        return slot["state"] == "waiting" and text in slot["reason"]

    return node.wait_slot(name, found, f"a wait for {text!r}")


def said(node, *command):
    """What trtllmctl prints, on one line."""
    result = node.ctl(*command)
    return " ".join((result.stdout + result.stderr).split())
