"""Passes an operator's stop on to the slots that an edit has only multiplied or renamed."""

import re
from collections.abc import Collection, Mapping

from trtllmd.plan.blueprint import Blueprint
from trtllmd.plan.diff import edited_keys, renamed_as
from trtllmd.state.records import NodeState


def inherited_stops(
    known: Collection[Blueprint], wanted: Mapping[str, Blueprint], state: NodeState
) -> list[str]:
    """Returns the new slots that join a wholly stopped set, or are such a set under a new name.

    `known` also has the slots that a change is removing.
    """
    stopped = _stopped_sets({one.name: one.set_name for one in known}, state)
    removed = stopped - {one.set_name for one in wanted.values()}
    forerunners = [one for one in known if one.set_name in removed]

    def is_renamed(new: Blueprint) -> bool:
        pairs = ((old, renamed_as(old, new)) for old in forerunners)
        return any(not edited_keys(old.settings, same.settings) for old, same in pairs)

    newcomers = {one.name: one for one in known if one.name not in state.assignments}
    return [name for name, one in newcomers.items() if one.set_name in stopped or is_renamed(one)]


def _stopped_sets(set_of: Mapping[str, str], state: NodeState) -> set[str]:
    stops: dict[str, list[bool]] = {}
    for slot in state.assignments:
        # After a boot, only its name tells the set of a slot that the file no longer has.
        for name in [set_of[slot]] if slot in set_of else [slot, re.sub(r"-\d+$", "", slot)]:
            stops.setdefault(name, []).append(slot in state.stopped)
    return {name for name, members in stops.items() if all(members)}
