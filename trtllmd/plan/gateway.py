"""What is wrong with the slots that a gateway offers."""

import re
from collections.abc import Iterator, Sequence

from trtllmd.common.errors import Problem, Severity
from trtllmd.config.gateway import is_loopback
from trtllmd.config.settings import GatewaySettings, SlotSettings
from trtllmd.plan.model_names import claimed_names
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.openai.servers import SERVERS


def gateway_problems(gateway: GatewaySettings, slots: Sequence[SlotSettings]) -> Iterator[Problem]:
    offered = {slot.gateway_names[0]: slot for slot in slots if slot.gateway_names}
    owners = {name: name for name in offered}
    for own, slot in offered.items():
        for name in claimed_names(slot):
            if (owner := owners.setdefault(name, own)) != own:
                key = "aliases" if name in slot.gateway_names else "args"
                message = f"at the gateway, the name {name!r} already belongs to {owner}. "
                yield Problem(
                    f"{message}Rename one, or set gateway = false.", key=key, slot=slot.name
                )
        doors = {"address": slot.address}
        doors |= {"front.address": slot.front_address} if slot.front_ports else {}
        key = next((key for key, address in doors.items() if not is_loopback(address)), "")
        if gateway.keys_file and key and not _has_own_key(slot):
            message = f"other hosts can reach this model at {doors[key]} with no key. Remove this "
            message += "address to leave the gateway as the only way in."
            yield Problem(message, key=key, slot=slot.name, severity=Severity.WARNING)


def _has_own_key(slot: SlotSettings) -> bool:
    """Says whether the server seems to ask its clients for a key.

    A known server reads only its own names, so a key for another service does not count.
    """
    if slot.health.headers:
        return True
    variables = options.engine_variables(slot) | slot.variables
    if server := SERVERS.get(slot.runtime):
        flag = options.last(options.of_slot(slot), "--api-key", "--api-key-file")
        return bool(flag or variables.get(server.KEY_VARIABLE or ""))
    flags = (word.partition("=")[0] for word in (*slot.command, *slot.args) if word[:1] == "-")
    return any(re.search("(?i)api[-_]key", name) for name in (*flags, *variables))
