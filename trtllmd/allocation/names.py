"""Names that keep slots, ranks and daemons apart on one host."""

import hashlib
import os
from typing import TypedDict

from trtllmd.common.folders import SHM_DIR
from trtllmd.config.settings import NodeSettings

# A slot may have a copy that serves, one that starts, and one that finishes its requests.
LANES = 3


class Names(TypedDict):
    shm_prefix: str
    tmp_dir: str
    cache_dir: str
    scratch_dir: str
    mpi_job: str
    lane: int


def instance_id(node: NodeSettings, salt: str) -> str:
    """Tells this daemon from others. The salt parts containers that have the same folders."""
    return _digest(f"{node.runtime_dir}\0{node.state_dir}\0{salt}", 8)


def lane_name(slot: str, lane: int) -> str:
    """What one copy of a slot goes by. No slot's name has a plus."""
    return slot + "+" * lane


def of_copy(node: NodeSettings, instance: str, slot: str, lane: int) -> Names:
    """The names in an assignment. All copies of a slot use one cache."""
    own = lane_name(slot, lane)
    return {
        "shm_prefix": shm_prefix(instance, own),
        "tmp_dir": tmp_dir(instance, own),
        "cache_dir": cache_dir(node, instance, slot),
        "scratch_dir": scratch_dir(node, instance, own),
        "mpi_job": mpi_job(instance, own),
        "lane": lane,
    }


def shm_prefix(instance: str, slot: str) -> str:
    # With the length in it, the prefix of slot "a" does not begin that of slot "a_b".
    return f"trtllmd_{instance}_{len(slot):02d}_{slot}_"


def instance_of(shm_prefix: str) -> str:
    return shm_prefix.split("_")[1]


def rank_prefix(shm_prefix: str, rank: int) -> str:
    return f"{shm_prefix}r{rank}_"


def tmp_dir(instance: str, slot: str) -> str:
    # Short, because libraries put unix sockets in TMPDIR, and those paths end at 107 bytes.
    return f"{SHM_DIR}/trtllmd_{instance}_t{_digest(slot, 12)}"


def cache_dir(node: NodeSettings, instance: str, slot: str) -> str:
    # With the instance in it, the folder is ours even in a cache_dir that others use too.
    return node.cache_dir and os.path.join(node.cache_dir, f"{slot}-{instance}")


def scratch_dir(node: NodeSettings, instance: str, slot: str) -> str:
    return node.cache_dir and os.path.join(node.cache_dir, f"tmp-{instance}-{_digest(slot, 12)}")


def mpi_job(instance: str, slot: str) -> str:
    return f"trtllmd-{instance}-{slot}"


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]
