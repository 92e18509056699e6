"""Says which of the gateway's clients a change would shut out."""

from collections.abc import Iterator, Mapping

from trtllmd.common.errors import Problem
from trtllmd.common.net import host_and_port
from trtllmd.config.settings import GatewaySettings
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import is_same_version
from trtllmd.plan.model_names import claimed_names, default_names


def by_settings(old: GatewaySettings, new: GatewaySettings | None) -> Iterator[str]:
    """Yields a note if the gateway would close, move or revoke a key."""
    if new is None:
        yield f"The gateway stops listening at {_url_of(old)}."
        return
    if _url_of(old) != _url_of(new):
        yield f"The gateway moves from {_url_of(old)} to {_url_of(new)}."
    if old.key_names and new.key_names is not None:
        revoked = [name for digest, name in old.key_names.items() if digest not in new.key_names]
        if revoked:
            yield f"Keys that stop working: {', '.join(revoked)}."


def by_names(old: Mapping[str, Blueprint], new: Mapping[str, Blueprint]) -> Iterator[str]:
    """Yields a note for the model names that the new plan would no longer offer."""
    before, after = (
        {name for one in plan.values() for name in claimed_names(one.settings)}
        for plan in (old, new)
    )
    offered = {model for model, sets in _sets_by_default_name(old).items() if len(sets) == 1}
    defaults = _sets_by_default_name(new)
    if lost := (before | offered) - after - defaults.keys():
        yield f"Model names that stop working: {', '.join(sorted(lost))}."
    for model, sets in defaults.items():
        if len(sets) > 1 and model in offered - after:
            yield (
                f"{' and '.join(sorted(sets))} both serve {model}, so its own name stops working "
                "at the gateway. To keep that name, add it to the aliases of one."
            )


def without_way_back(
    old: Mapping[str, Blueprint], new: Mapping[str, Blueprint]
) -> Iterator[Problem]:
    """Yields a problem for each slot that trades the gateway for a front, and changes version.

    The gateway closes at once, so a slot that went back would have neither.
    """
    for name in filter(old.__contains__, new):
        before, after = old[name].settings, new[name].settings
        is_trade = before.gateway_names and after.front_ports and not before.front_ports
        if is_trade and not is_same_version(old[name], new[name]):
            message = "if its new version failed, it would lack both this front and the gateway. "
            message += "Reload once before you remove [gateway]."
            yield Problem(message, key="front", slot=name)


def _sets_by_default_name(plan: Mapping[str, Blueprint]) -> dict[str, set[str]]:
    sets: dict[str, set[str]] = {}
    for one in plan.values():
        for model in default_names(one):
            sets.setdefault(model, set()).add(one.set_name)
    return sets


def _url_of(gateway: GatewaySettings) -> str:
    scheme = "https" if gateway.certificate else "http"
    return f"{scheme}://{host_and_port(gateway.address, gateway.port)}"
