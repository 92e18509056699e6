"""Reads a config: the main file, its includes and its env files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from itertools import chain

from trtllmd.common.errors import ConfigError, Problem
from trtllmd.common.folders import default_cache_folder, default_folder
from trtllmd.common.text import suggest
from trtllmd.config.document import Document, read_document
from trtllmd.config.files import refusal
from trtllmd.config.gateway import read_gateway
from trtllmd.config.includes import Gaps, included
from trtllmd.config.limits import MAX_PROBLEMS, MAX_SLOTS
from trtllmd.config.settings import NODE_KEYS, SLOT_KEYS, NodeSettings, SlotSettings
from trtllmd.config.slots import Origin, SlotReader, TooManySlots
from trtllmd.config.tables import TableReader, Values, is_sound

_TABLES = ["node", "gateway", "defaults", "slots"]


@dataclass(frozen=True)
class Config:
    node: NodeSettings
    slots: dict[str, SlotSettings]  # the valid ones, in config order, with replicas expanded
    problems: list[Problem]
    _main: Document
    _origins: dict[str, Origin]
    _gaps: Gaps

    @property
    def origins(self) -> dict[str, str]:
        """Returns the file that defines each slot."""
        return {name: self._origins[name].document.path for name in self.slots}

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps.paths or self._gaps.patterns)

    def missing(self, slots: Iterable[str], origins: Mapping[str, str]) -> dict[str, str]:
        """Returns the earlier `slots` that may be absent only for a failed copy, mount or edit.

        Each maps to the path or pattern to blame. A slot of unknown origin may be from any path.
        """
        absent = [name for name in slots if name not in self.slots]
        left_out = (name for name in absent if not self._would_read(origins.get(name, self.path)))
        return {name: gap for name in left_out for gap in self._gaps.patterns} | {
            name: gap
            for name in absent
            for gap in self._gaps.paths
            if f"{origins.get(name, gap)}/".startswith(f"{gap}/")
        }

    def _would_read(self, file: str) -> bool:
        """Says whether the config would read this file, if it were there."""
        base = f"{self._main.folder}/"  # Brackets in its name are no part of a pattern.
        patterns = (pattern.removeprefix(base) for pattern in self.node.include)
        return file == self.path or any(fnmatch(file.removeprefix(base), one) for one in patterns)

    @property
    def path(self) -> str:
        return self._main.path

    def locate(self, problem: Problem) -> Problem:
        """Adds the file, the line and the full key to a problem that another layer found."""
        if problem.file:
            return problem
        key = tuple(problem.key.split(".")) if problem.key else ()
        if problem.slot in self._origins and key[:1] != ("node",):
            document, key = self._origins[problem.slot].find(key)
        else:
            is_whole = not problem.slot or key[:1] == ("node",)
            document, key = self._main, key if is_whole else ("slots", problem.slot, *key)
        place = document.problem(key, "")
        return replace(problem, file=place.file, line=place.line, key=place.key)

    def line_of(self, slot: str, key: str) -> int:
        return self.locate(Problem("", slot=slot, key=key)).line


def load_config(path: str, *, files: bool = True) -> Config:
    """Reads the config, and with `files` its env files. Raises ConfigError if [node] is bad.

    The problems of slots are returned in the result, beside the slots that have none.
    """
    main = read_document(os.path.abspath(os.path.expanduser(path)))
    if not main.size:  # An empty file, taken at its word, would make a reload stop every server.
        raise refusal(
            main.path, "is empty, as after a failed copy. To run no slots, write [slots]."
        )
    problems: list[Problem] = []
    node = _read_node(main, problems)
    gateway_port, node["gateway"] = read_gateway(main, problems, files=files)
    node_is_known = not problems
    reader = SlotReader(main, problems, files, gateway_port)
    patterns = node["include"] if isinstance(node.get("include"), tuple) else ()
    order, gaps = {main.path: 0}, Gaps()
    for document in chain([main], included(main, patterns, problems, gaps)):
        order.setdefault(document.path, len(order))
        if not _read_slots(document, reader):
            break
    problems.sort(key=lambda problem: (order.get(problem.file, len(order)), problem.line))
    if not node_is_known:
        raise ConfigError(problems)
    return Config(NodeSettings(**node), reader.slots, problems, main, reader.origins, gaps)


def config_of(path: str, node: NodeSettings, slots: dict[str, SlotSettings]) -> Config:
    """Returns a config of settings that ran earlier, and that the file may no longer hold."""
    main = Document(path, 0, {}, {})
    origins = {name: Origin(main, slot.set_name, main, frozenset()) for name, slot in slots.items()}
    return Config(node, slots, [], main, origins, Gaps())


def _read_node(main: Document, problems: list[Problem]) -> Values:
    reader = TableReader(main, problems)
    node = reader.read(("node",), main.data.get("node", {}), NODE_KEYS)
    given = {name for name, value in node.items() if is_sound(value)}
    if {"virtual_gpus", "inventory"} <= given:
        reader.refuse(("node", "inventory"), "can't be used with virtual_gpus. Remove one.")
    lists = ("application_xids", "hardware_xids")
    if set(lists) <= given and (both := set(node[lists[0]]) & set(node[lists[1]])):
        reader.refuse(("node", lists[1]), f"XID {min(both)} is in {lists[0]} too. Keep it in one.")
    for name, other in (lists, lists[::-1]):
        if name in given and other not in node:  # A listed XID leaves the other list's default.
            default = NodeSettings.model_fields[other].default
            node[other] = tuple(xid for xid in default if xid not in node[name])
    node = {f"{kind}_dir": default_folder(kind) for kind in ("runtime", "state", "log")} | node
    return {"cache_dir": default_cache_folder(str(node["state_dir"]))} | node


def _read_slots(document: Document, reader: SlotReader) -> bool:
    """Adds a file's slots. Returns False if a limit was passed, and reading should stop."""
    problems = reader.problems

    def gave_up() -> bool:
        if len(problems) >= MAX_PROBLEMS:
            problems.append(document.problem((), "has too many errors to go on. Fix these first."))
        return len(problems) > MAX_PROBLEMS

    for name in document.data:
        if message := _misplaced(name, is_main=document is reader.main):
            problems.append(document.problem((name,), message))
            if gave_up():
                return False
    tables = document.data.get("slots", {})
    if not isinstance(tables, dict):
        message = "each slot is a table with a name. Write [slots.NAME], in single brackets."
        problems.append(document.problem(("slots",), message))
        return True
    for name, table in tables.items():
        try:
            if len(tables) > MAX_SLOTS:
                raise TooManySlots
            if name in SLOT_KEYS and not isinstance(table, dict):
                message = "stands outside any slot. Put it under [slots.NAME] or [defaults]."
                problems.append(document.problem(("slots", name), message))
            else:
                reader.add(document, name, table)
        except TooManySlots:
            message = (
                f"there are more than {MAX_SLOTS} slots, replicas counted, which is the limit."
            )
            problems.append(document.problem(("slots",), message))
            return False
        if gave_up():
            return False
    return True


def _misplaced(name: str, *, is_main: bool) -> str | None:
    if name == "slots" or (is_main and name in _TABLES):
        return None
    if not is_main:
        return "an included file holds only [slots.NAME] tables. Move the rest to the main file."
    if name in NODE_KEYS:
        return "stands outside any table. Put it under [node]."
    if name in SLOT_KEYS:
        return "stands outside any table. Put it under [slots.NAME] or [defaults]."
    hint = suggest(name, _TABLES)
    return f"unknown. A config holds [node], [gateway], [defaults] and [slots.NAME].{hint}"
