"""Any server, from its command line: alone, or once a rank under mpirun."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress

from trtllmd.allocation.assignment import Assignment
from trtllmd.runtimes.assemble import options
from trtllmd.runtimes.assemble.placeholders import fill_all, mentioned
from trtllmd.runtimes.base import Runtime, ServerTraits
from trtllmd.runtimes.openai.llama_cpp import LlamaCpp
from trtllmd.runtimes.openai.servers import SERVERS
from trtllmd.runtimes.spec import KeySources, Progress


class Command(Runtime):
    @property
    def executable_key(self) -> str:
        return "command"

    @property
    def executables(self) -> tuple[str, ...]:
        return self.settings.command[:1]

    @property
    def ranks(self) -> int:
        return self.settings.ranks or 0

    def arguments(self, assignment: Assignment, rank: int, values: Mapping[str, str]) -> list[str]:
        return list(fill_all((*self.settings.command[1:], *self.settings.args), values))

    def server(self, assignment: Assignment) -> ServerTraits:
        slot, health = self.settings, self.settings.health
        named = mentioned(*slot.wrapper, *slot.command, *slot.args, *slot.env.values())
        used = {*slot.ports, *(name for name in assignment.ports if f"{name}_port" in named)}
        progress, page = health.progress, None
        if health.path or health.inference.path or progress.counters or progress.in_flight:
            used.add("http")
            # It may be one of the servers that we know, started the operator's own way.
            names = tuple(server.METRICS for server in SERVERS.values())
            page = Progress(assignment.ports.get("http", 0), progress.path, (), names=names)
        return ServerTraits(
            listens=tuple(name for name in assignment.ports if name in used),
            possible_progress=page,
            api_key=self._api_key(),
            may_finish=True,
        )

    def _api_key(self) -> KeySources:
        words: list[str] = []
        slot = self.settings
        for word in fill_all((*slot.command, *slot.args), {"name": slot.name}):
            with suppress(ValueError):  # one word may hold a whole command line, as after sh -c
                words += shlex.split(word) if re.search(" --api[-_]key", word) else [word]
        variables = tuple(filter(None, (server.KEY_VARIABLE for server in SERVERS.values())))
        value, file = options.last(words, "--api-key"), options.last(words, "--api-key-file")
        if value and (variable := re.fullmatch(r"\$\{?(\w+)\}?", value)):
            return KeySources(variables=(variable[1],))
        file = file and os.path.join(slot.workdir, file)
        is_llama = any(os.path.basename(word) == LlamaCpp.PROGRAM for word in words)
        return KeySources(value, file, variables=variables, are_lists=is_llama)
