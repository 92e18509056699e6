"""Decides which route each model name leads to at the gateway.

A name that the config gives always wins. One that only a server gives its model goes to the route
with the strongest claim, and is not offered if two routes are level.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from trtllmd.config.settings import SlotSettings
from trtllmd.front.routes import Route
from trtllmd.node.fronts.listings import Listings
from trtllmd.node.plan_in_force import PlanInForce
from trtllmd.node.slots import Slots
from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.model_names import claimed_names, default_names, namesake, served_names
from trtllmd.slot.slot import Slot


class Strength(IntEnum):
    GIVER = 1  # The slot had the model before a change that may yet be undone.
    HEIR = 2  # It is to get a model that another slot has given up, so requests wait for it.
    NEWCOMER = 3  # It has the model, by a change that may yet be undone.
    HOLDER = 4  # It has the model, and had it before any such change.


class NameClaim(NamedTuple):
    name: str
    route: str
    strength: Strength


def configured(routes: Iterable[Route], owners: Mapping[str, SlotSettings]) -> dict[str, str]:
    """Maps each name in the config to its route. If two claim a name, one that can serve has it."""
    found: dict[str, str] = {}
    for route in sorted(routes, key=lambda route: (not route.servers, not route.holds)):
        for name in claimed_names(owners[route.name]):
            found.setdefault(name, route.name)
    return dict(sorted(found.items()))


def undisputed(claims: Iterable[NameClaim]) -> dict[str, str]:
    """Maps each name to the route with the strongest claim, if there is only one such route."""
    routes = defaultdict[tuple[str, Strength], set[str]](set)
    for claim in claims:
        routes[claim.name, claim.strength].add(claim.route)
    strongest = {name: routes[name, strength] for name, strength in sorted(routes)}
    return {name: rivals.pop() for name, rivals in strongest.items() if len(rivals) == 1}


class ServerNames:
    """Finds the claims to the names that servers give their models."""

    def __init__(self, plan: PlanInForce, slots: Slots, listings: Listings) -> None:
        self._plan, self._slots, self._listings = plan, slots, listings

    def claims(
        self, route_of_set: Mapping[str, str], offered: Mapping[str, str]
    ) -> Iterator[NameClaim]:
        """Yields the claims of these replica sets. `offered` gives each name's route so far."""
        for slot in self._slots:
            if (route := route_of_set.get(slot.blueprint.set_name)) and not slot.leaving:
                yield from self._claims_of(slot, route, offered)
        for aim in self._heirs(offered):
            if route := route_of_set.get(aim.set_name):
                for name in served_names(aim, aim.spec()):
                    yield NameClaim(name, route, Strength.HEIR)

    def _claims_of(self, slot: Slot, route: str, offered: Mapping[str, str]) -> Iterator[NameClaim]:
        goal = self._plan.goal_of(slot.name)
        if goal is None or not goal.is_under_way:
            for name in self._listings.of_model(slot):
                yield NameClaim(name, route, Strength.HOLDER)
            return
        had_model = namesake(slot.current) in {namesake(one) for one in goal.good.values() if one}
        for name in self._listings.of_model(slot):
            had_name = had_model and offered.get(name, route) == route
            yield NameClaim(name, route, Strength.HOLDER if had_name else Strength.NEWCOMER)
        for name in self._listings.latest(slot):
            yield NameClaim(name, route, Strength.GIVER)

    def _heirs(self, offered: Iterable[str]) -> Iterator[Blueprint]:
        """Yields the aim of each slot that has yet to get a model that served before its change."""
        goals = [goal for goal in self._plan.goals.values() if goal.is_under_way]
        before = (one for goal in goals for one in goal.good.values() if one)
        served = {*offered, *(name for one in before for name in default_names(one))}
        for aim in (one for goal in goals for one in goal.aim.values() if one):
            slot = self._slots.get(aim.name)
            present = default_names(slot.current) if slot and not slot.leaving else ()
            # A server that tells no names could not be kept from answering for that model.
            is_named = slot is None or self._listings.of_model(slot)
            if served.intersection(default_names(aim)).difference(present) and is_named:
                yield aim
