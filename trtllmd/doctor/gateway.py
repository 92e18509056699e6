"""Checks the gateway's files and port. It changes nothing."""

import os
import stat
from contextlib import suppress

from trtllmd.config.certificate import date_problem
from trtllmd.config.gateway import is_loopback
from trtllmd.config.settings import NodeSettings
from trtllmd.doctor.finding import Finding
from trtllmd.host import procfs
from trtllmd.host.sockets import port_holder


def examine(node: NodeSettings) -> Finding:
    if (gateway := node.gateway) is None:
        return Finding("skip", "there is no [gateway]")
    holder = port_holder(gateway.port)
    process = procfs.find(holder.pid) if holder and holder.pid else None
    if process and process.name != os.path.basename(node.haproxy)[:15]:
        detail = f"port {gateway.port} of the gateway is held by {holder}"
        return Finding("fail", detail, "Stop it, or change gateway.port.")
    pem, text = gateway.certificate, gateway.certificate_text
    if text and (problem := date_problem(text)):
        return Finding("fail", problem.rstrip("."), f"Replace {pem}, and reload.")
    for path in filter(None, (gateway.keys_file, gateway.certificate)):
        with suppress(OSError):
            if os.stat(path).st_mode & (stat.S_IROTH | stat.S_IWOTH):
                return Finding("warn", f"{path} is open to every user", f"Run chmod o= {path}.")
    if gateway.keys_file and not (gateway.certificate or is_loopback(gateway.address)):
        return Finding("warn", "keys cross the network in the clear", "Set gateway.certificate.")
    return Finding("ok", f"nothing is in the way of the gateway on port {gateway.port}")
