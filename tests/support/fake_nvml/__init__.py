"""A node with GPUs, for any process that is started with `FakeNvml.env` in its environment.

    nvml = FakeNvml(tmp_path / "nvml", "pcie-pairs")
    daemon = start(env={**os.environ, **nvml.env})
    nvml.run_on(3, pid=4242)
    nvml.xid(3, 79)

The real pynvml binding runs. Only the C library below it is replaced (path/fake_libnvml.py), by
one that reads a JSON file on every call, so a change takes effect at once. GPUs are named by
their index in the inventory, also after `remove`.
"""

import contextlib
import json
import os
from pathlib import Path

from tests.support.waiting import alive, until

INVENTORIES = Path(__file__).parents[2] / "data" / "inventories"
DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, VERSION_MISMATCH = 9, 12, 18
NO_PERMISSION, UNKNOWN = 4, 999


class FakeNvml:
    def __init__(self, folder, inventory="pcie-pairs"):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state = json.loads((INVENTORIES / f"{inventory}.json").read_text())
        self.uuids = [gpu["uuid"] for gpu in self.state["gpus"]]
        path = [str(Path(__file__).parent / "path"), os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "FAKE_NVML": str(folder)}
        (self.folder / "dev").mkdir(exist_ok=True)
        for gpu in range(len(self.uuids)):
            self.device(gpu).touch()
        self.set(events=[])

    def device(self, gpu):
        """Stands for /dev/nvidiaN, which every process on the card has open."""
        return self.folder.resolve() / "dev" / f"nvidia{self.state['gpus'][gpu]['minor']}"

    def set(self, gpu=None, **fields):
        """Change the node, or one GPU. Beside the fields of an inventory, there are:

        on both: hang (True, or a C function's name), unsupported (C functions' names);
        on the node: init_error (an NVML code);
        on a GPU: lost, removed, memory_used, utilization, temperature, processes, recovery,
        handle_error (an NVML code).
        """
        (self.state if gpu is None else self.state["gpus"][gpu]).update(fields)
        draft = self.folder / "draft"
        draft.write_text(json.dumps(self.state))
        draft.replace(self.folder / "state.json")

    def driver(self, loaded):
        self.set(init_error=0 if loaded else DRIVER_NOT_LOADED)

    def hang(self, on=True, gpu=None):
        """Calls block until `hang(False)`."""
        self.set(gpu, hang=on)

    def run_on(self, gpu, pid, memory=2**30):
        """Make `pid` the one process on a GPU; None frees it."""
        processes = [] if pid is None else [{"pid": pid, "memory_bytes": memory}]
        self.set(gpu, processes=processes, memory_used=memory * len(processes))

    def remove(self, gpu):
        """As after a boot without the card: the later ones move up."""
        self.set(gpu, removed=True)

    def lose(self, gpu):
        """The card falls off the bus: it is still counted, and every call on it fails."""
        self.set(gpu, lost=True)

    def xid(self, gpu, xid):
        self._event(gpu, {"xid": xid})

    def ecc_error(self, gpu):
        self._event(gpu, {})

    def unavailable(self, gpu):
        self._event(gpu, {"kind": 0x4000})

    def advise(self, gpu, recovery):
        self.set(gpu, recovery=recovery)
        self._event(gpu, {"kind": 0x8000})

    def holders(self, gpu=None):
        """The live processes that have this card open, or that have started NVML at all."""
        pids = self._marked("init")
        return [pid for pid in pids if gpu is None or str(self.device(gpu)) in _open_files(pid)]

    def handles(self, gpu):
        """How many processes have ever taken this card's handle."""
        return len(list(self.folder.glob(f"handle.{self.uuids[gpu]}.*")))

    def listeners(self, gpu):
        return self._marked(f"events.{self.uuids[gpu]}")

    def starts(self):
        """How many processes have ever started NVML."""
        return len(list(self.folder.glob("init.*")))

    def _event(self, gpu, fields):
        # As with the real driver, an event that nobody has registered for would be gone.
        until(lambda: self.listeners(gpu), f"a listener for the events of GPU {gpu}")
        self.set(events=[*self.state["events"], {"gpu": gpu, **fields}])

    def _marked(self, what):
        pids = (int(mark.suffix[1:]) for mark in self.folder.glob(f"{what}.*"))
        return sorted(filter(alive, pids))


def _open_files(pid):
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")
