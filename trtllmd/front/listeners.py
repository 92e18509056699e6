"""Which ports can be had.

HAProxy must never be given one that can't. It would not start, and in a reload it would pause the
listeners of all fronts while it tries again.
"""

import errno
import socket
from collections.abc import Collection, Iterable
from contextlib import ExitStack

from trtllmd.front.endpoints import Address, Endpoint
from trtllmd.host.sockets import port_holder


def obstacles(endpoints: Iterable[Endpoint], ours: Collection[Address]) -> dict[str, str]:
    """Says by backend why an endpoint can't listen. HAProxy has `ours` already. This blocks."""
    found: dict[str, str] = {}
    owners: dict[Address, str] = {}
    with ExitStack() as held:  # until the end, so that two fronts that overlap are found too
        for endpoint in endpoints:
            at, cause = endpoint.listener, None
            if at in owners:
                cause = f"the front of {owners[at]} has it"
            elif at not in ours:
                cause = _try(at, held)
            if cause:
                found[endpoint.backend] = (
                    f"the front of {endpoint.route} can't listen on {at}: {cause}"
                )
            else:
                owners[at] = endpoint.route
    return found


def _try(at: Address, held: ExitStack) -> str | None:
    try:
        family = socket.AF_INET6 if ":" in at.host else socket.AF_INET
        probe = held.enter_context(socket.socket(family))
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((at.host, at.port))
        probe.listen()
    except OSError as error:
        if error.errno == errno.EADDRINUSE and (holder := port_holder(at.port)):
            return f"it is held by {holder}"
        if error.errno == errno.EADDRNOTAVAIL:
            return "this host has no such address"
        return str(error.strerror).lower()
    return None
