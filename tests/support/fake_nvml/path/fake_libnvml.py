"""NVML's C functions in Python. Each returns an NVML code, and answers through its pointers."""

import ctypes
import json
import os
import time
from collections import namedtuple
from pathlib import Path

from fake_gpu_users import users_of

INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, TOO_SMALL, TIMEOUT, LOST = 2, 3, 6, 7, 10, 15
NO_ATTACH, ECC_EVENT, XID_EVENT, SWITCH = 2, 2, 8, 2
UNAVAILABLE_EVENT, RECOVERY_EVENT = 0x4000, 0x8000
PCIE = {"switch": 10, "bridge": 30, "numa": 40, "system": 50}
FABRIC = {None: (0, 0), "pending": (2, 0), "ready": (3, 0), "failed": (3, 999)}
RESERVED_MEMORY = 615 * 2**20
FOLDER = Path(os.environ["FAKE_NVML"])
_STATE = str(FOLDER / "state.json")

Loaded = namedtuple("Loaded", "file inode state")
_loaded = None


def state():
    """Each change is a new file. The last one stays open, so that none can get its inode."""
    global _loaded
    loaded = _loaded
    if loaded is None or loaded.inode != os.stat(_STATE).st_ino:
        file = open(_STATE)  # noqa: SIM115
        loaded = _loaded = Loaded(file, os.fstat(file.fileno()).st_ino, json.load(file))
    return loaded.state


def mark(what):
    (FOLDER / f"{what}.{os.getpid()}").touch()


def open_device(position):
    os.open(FOLDER / "dev" / f"nvidia{state()['gpus'][position]['minor']}", os.O_RDONLY)


def point(pointer, position, instance=0):
    """Make a handle, whose address is a GPU's position in the file and a MIG instance."""
    ctypes.c_void_p.from_address(ctypes.addressof(pointer)).value = (position + 1) * 100 + instance


def unwrap(argument):
    """A handle becomes its GPU's entry, a reference its target, and a C number an int."""
    if type(argument).__name__ == "LP_struct_c_nvmlDevice_t":
        position, instance = divmod(ctypes.cast(argument, ctypes.c_void_p).value - 100, 100)
        gpu = {**state()["gpus"][position], "position": position}
        return {**gpu, **gpu["mig_instances"][instance - 1], "mig": False} if instance else gpu
    if isinstance(argument, ctypes._SimpleCData):
        return argument.value
    return getattr(argument, "_obj", argument)


def obstacle(name, entries):
    """Wait out a hang. `entries` gives the parts of the file that the call is about."""
    while any(entry.get("hang") in (True, name) for entry in entries()):
        time.sleep(0.02)
    if any(entry.get("lost") or entry.get("removed") for entry in entries()):
        return LOST
    return NOT_SUPPORTED if any(name in e.get("unsupported", ()) for e in entries()) else 0


def set_bits(words, bits):
    for bit in bits:
        words[bit // 64] |= 1 << bit % 64


def bus_id(gpu):
    return f"0000{gpu['pci'].upper()}"


class Library:
    def __getattr__(self, name):
        function = getattr(Functions, name.removeprefix("nvml"))

        def call(*args):
            def entries():
                return [state(), *(arg for arg in map(unwrap, args) if isinstance(arg, dict))]

            return obstacle(name, entries) or function(_session, *map(unwrap, args)) or 0

        if name == "nvmlInitWithFlags":
            mark("init")
        return call

    @staticmethod
    def nvmlErrorString(code):
        return f"error {code}".encode()


class Functions:
    def InitWithFlags(self, flags):
        node = state()
        self.positions = [at for at, gpu in enumerate(node["gpus"]) if not gpu.get("removed")]
        self.registered = {}
        if node.get("init_error"):
            return node["init_error"]
        # As driver 580 does: it opens every card at once, or with NO_ATTACH finds none.
        if flags & NO_ATTACH:
            self.positions = []
        for position in self.positions:
            open_device(position)

    def SystemGetDriverVersion(self, text, size):
        text.value = state()["driver"].encode()

    def DeviceGetCount_v2(self, count):
        count.value = len(self.positions)

    def DeviceGetHandleByIndex_v2(self, index, handle):
        if index >= len(self.positions):
            return INVALID_ARGUMENT
        position = self.positions[index]
        if code := state()["gpus"][position].get("handle_error"):
            return code
        mark(f"handle.{state()['gpus'][position]['uuid']}")
        open_device(position)
        point(handle, position)
        return obstacle("nvmlDeviceGetHandleByIndex_v2", lambda: [state()["gpus"][position]])

    def DeviceGetHandleByPciBusId_v2(self, address, handle):
        for index, position in enumerate(self.positions):
            if state()["gpus"][position]["pci"] == address.decode():
                return self.DeviceGetHandleByIndex_v2(index, handle)
        return NOT_FOUND

    def DeviceGetUUID(self, gpu, text, size):
        text.value = gpu["uuid"].encode()

    def DeviceGetMinorNumber(self, gpu, minor):
        minor.value = gpu["minor"]

    def DeviceGetName(self, gpu, text, size):
        text.value = gpu["name"].encode()

    def DeviceGetPciInfo_v3(self, gpu, info):
        info.busId = bus_id(gpu)

    def DeviceGetMemoryInfo_v2(self, gpu, memory):
        memory.total, memory.used = gpu["memory_bytes"], gpu.get("memory_used", 0)
        memory.used += sum(one["memory_bytes"] for one in users_of(FOLDER, gpu))

    def DeviceGetMemoryInfo(self, gpu, memory):
        self.DeviceGetMemoryInfo_v2(gpu, memory)
        memory.used += RESERVED_MEMORY

    def DeviceGetMemoryAffinity(self, gpu, size, words, scope):
        set_bits(words, [gpu["numa_node"]])

    def DeviceGetNumaNodeId(self, gpu, node):
        node.value = gpu.get("memory_node", 0)
        return 0 if "memory_node" in gpu else NOT_SUPPORTED

    def DeviceGetCpuAffinity(self, gpu, size, words):
        set_bits(words, gpu["cpus"])

    def DeviceGetMigMode(self, gpu, current, pending):
        current.value = pending.value = gpu["mig"]

    def DeviceGetMaxMigDeviceCount(self, gpu, count):
        count.value = 7

    def DeviceGetMigDeviceHandleByIndex(self, gpu, index, handle):
        if index >= len(gpu["mig_instances"]):
            return NOT_FOUND
        point(handle, gpu["position"], index + 1)

    def DeviceGetGpuFabricInfo(self, gpu, info):
        info.state, info.status = FABRIC[gpu["fabric"]]

    def DeviceGetNvLinkState(self, gpu, link, active):
        active.value = 1
        return 0 if link < len(nvlink_peers(gpu)) else INVALID_ARGUMENT

    def DeviceGetNvLinkRemoteDeviceType(self, gpu, link, kind):
        kind.value = SWITCH if state()["nvswitch"] else 0

    def DeviceGetNvLinkRemotePciInfo_v2(self, gpu, link, info):
        info.busId = bus_id(nvlink_peers(gpu)[link])

    def DeviceGetP2PStatus(self, a, b, kind, status):
        status.value = 0 if a["peers"][b["uuid"]][{0: "p2p", 2: "nvlink"}[kind]] else 5

    def DeviceGetTopologyCommonAncestor(self, a, b, level):
        level.value = PCIE[a["peers"][b["uuid"]]["pcie"]]

    def DeviceGetUtilizationRates(self, gpu, rates):
        rates.gpu = gpu.get("utilization", 0)

    def DeviceGetTemperature(self, gpu, sensor, degrees):
        degrees.value = gpu.get("temperature", 30)

    def DeviceGetComputeRunningProcesses_v3(self, gpu, count, table):
        processes = [*gpu.get("processes", []), *users_of(FOLDER, gpu)]
        room, count.value = count.value, len(processes)
        if room < len(processes):
            return TOO_SMALL
        for row, process in zip(table or (), processes, strict=False):
            row.pid, row.usedGpuMemory = process["pid"], process["memory_bytes"]

    def DeviceGetFieldValues(self, gpu, count, fields):
        fields[0].nvmlReturn = 0 if fields[0].fieldId == 230 else NOT_SUPPORTED
        fields[0].value.uiVal = gpu.get("recovery", 0)

    def DeviceGetSupportedEventTypes(self, gpu, kinds):
        kinds.value = ECC_EVENT | XID_EVENT | UNAVAILABLE_EVENT | RECOVERY_EVENT

    def EventSetCreate(self, events):
        point(events, 0)
        self.delivered = len(state()["events"])

    def DeviceRegisterEvents(self, gpu, kinds, events):
        self.registered[gpu["position"]] = kinds
        mark(f"events.{gpu['uuid']}")

    def EventSetWait_v2(self, events, data, milliseconds):
        end = time.monotonic() + milliseconds / 1000
        while time.monotonic() < end:
            node = state()
            for event in node["events"][self.delivered :]:
                self.delivered += 1
                kind = XID_EVENT if "xid" in event else event.get("kind", ECC_EVENT)
                if self.registered.get(event["gpu"], 0) & kind:
                    point(data.device, event["gpu"])
                    data.eventType, data.eventData = kind, event.get("xid", 0)
                    return 0
            if any(node["gpus"][position].get("lost") for position in list(self.registered)):
                return LOST
            time.sleep(0.02)
        return TIMEOUT


def nvlink_peers(gpu):
    return [peer for peer in state()["gpus"] if gpu["peers"].get(peer["uuid"], {}).get("nvlink")]


_session = Functions()
