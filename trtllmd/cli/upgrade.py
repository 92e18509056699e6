"""Checks that this code can replace a running daemon, which may be of the release before.

That daemon starts this module by name, so its name, argument and output must stay.
"""

import importlib
import sys

from trtllmd import __version__
from trtllmd.common.errors import ConfigError
from trtllmd.daemon import startup
from trtllmd.process.keeper import KeeperState

# Between them, these import all that a running node may come to start.
_PROGRAMS = (
    "cli.daemon",
    "daemon.service",
    "process.shim",
    "process.keeper",
    "gateway.server",
    "hardware.monitor",
    "gpu.checkpoint_helper",
    "hub.helper",
)


def main() -> int:
    """Prints the version if this code can start and accepts the config and the state."""
    keeper_state = KeeperState.load(sys.argv[1])
    for module in _PROGRAMS:
        importlib.import_module(f"trtllmd.{module}")
    try:
        startup.check_takeover(keeper_state.config, keeper_state.runtime_dir or "")
    except ConfigError as error:
        print(error.problems[0], file=sys.stderr)
        return 2
    print(__version__)
    return 0
