"""Asks one launch's server, with the operator's headers and the server's own API key."""

import asyncio
import os
from collections.abc import Collection, Mapping

from trtllmd.common.redact import Redactor
from trtllmd.common.tasks import in_thread, within
from trtllmd.config.secret_values import HEADER_VARIABLE
from trtllmd.models.files import Unreadable
from trtllmd.models.key_file import first_key
from trtllmd.models.llm_options import read_option
from trtllmd.runtimes.spec import KeySources
from trtllmd.slot.health.http import Prober, Reply, Target, Timeout
from trtllmd.slot.launch import Launch

_FILE_TIMEOUT = 5.0


class ServerClient:
    def __init__(self, prober: Prober, launch: Launch) -> None:
        self._prober, self._launch = prober, launch
        self._headers: dict[str, str] = {}
        self._made_from: Mapping[str, str] | None = None
        self._key: str | None = None
        # It masks a key that was read from a file, which nothing else knows.
        self.redact = Redactor(())

    async def ask(
        self,
        path: str,
        timeout: Timeout,
        body: str | None = None,
        *,
        expect: str = "",
        port: int | None = None,
        series: Collection[str] = (),
        headers: Mapping[str, str] | None = None,
        as_stranger: bool = False,
    ) -> Reply:
        headers = {} if as_stranger else {**await self.headers(), **(headers or {})}
        target = self._target(headers, port)
        return await self._prober.ask(target, path, timeout, body, expect, series)

    async def try_with(self, given: Mapping[str, str], path: str, timeout: float) -> Reply:
        """Asks as it would if `health.headers` were the `given` ones."""
        await self.headers()  # This finds the server's key.
        headers = headers_for(given, self._launch.spec.environment(os.environ), self._key)
        return await self._prober.ask(self._target(headers), path, timeout, None, "", ())

    def _target(self, headers: Mapping[str, str], port: int | None = None) -> Target:
        probes = self._launch.spec.probes
        return Target(probes.host, port or probes.port, headers, probes.reset_connections)

    async def headers(self) -> Mapping[str, str]:
        """Returns the operator's headers, with the server's key."""
        given = self._launch.record.blueprint.settings.health.headers
        if given != self._made_from:  # a reload may change them
            await self._make_headers(given)
        return self._headers

    async def _make_headers(self, given: Mapping[str, str]) -> None:
        launch, sources = self._launch, self._launch.spec.api_key
        is_complete = True
        if launch.record.file_key is None and (sources.text_file or sources.yaml_file):
            try:
                launch.note_file_key(await within(in_thread(_key_in_file, sources), _FILE_TIMEOUT))
            except (asyncio.TimeoutError, Unreadable):
                is_complete = False  # The next request tries again.
        in_file, named = launch.record.file_key, launch.spec.keys_in_variables(os.environ)
        value = sources.value or (named[0] if named and not in_file else None)
        key = (value.partition(",")[0] if value and sources.are_lists else value) or in_file
        self._key, self.redact = key, Redactor([key or ""])
        self._headers = headers_for(given, launch.spec.environment(os.environ), key)
        self._made_from = given if is_complete else None


def headers_for(
    given: Mapping[str, str], env: Mapping[str, str], key: str | None
) -> dict[str, str]:
    headers = {
        name: HEADER_VARIABLE.sub(lambda found: env[found[1]], text).strip()
        for name, text in given.items()
        if env.keys() >= set(HEADER_VARIABLE.findall(text))
    }
    if key and "authorization" not in map(str.lower, headers):
        headers["Authorization"] = f"Bearer {key.strip()}"
    # A request that can't even be sent would look like a dead server.
    return {name: value for name, value in headers.items() if value.isprintable()}


def _key_in_file(sources: KeySources) -> str | None:
    if sources.text_file:
        return first_key(sources.text_file)
    return read_option(sources.yaml_file or "", "api_key")
