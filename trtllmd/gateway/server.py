"""A gateway process. Its arguments are its folder, and the socket there that it listens on.

SIGTERM has it exit once it has no connection left.
"""

import asyncio
import hashlib
import os
import resource
import signal
import sys
from contextlib import closing

import msgspec
import uvloop
from aiohttp import web

from trtllmd.gateway.affinity import Affinity
from trtllmd.gateway.errors import Refusal
from trtllmd.gateway.folder import Folder
from trtllmd.gateway.record import Record, Recorder
from trtllmd.gateway.relay import Relay, Sessions, is_anthropic, route_of
from trtllmd.gateway.spool import Body, SmallReads, Spool
from trtllmd.gateway.table import Table
from trtllmd.host import procfs

_VERSIONED = (
    "chat/completions completions responses messages messages/count_tokens embeddings rerank score"
    " tokenize detokenize classify audio/transcriptions audio/translations audio/speech"
    " images/generations images/edits images/variations"
)
_PLAIN = "rerank v2/rerank score classify pooling tokenize detokenize infill"
ROUTES = {f"/v1/{path}" for path in _VERSIONED.split()} | {f"/{path}" for path in _PLAIN.split()}
_MODELS = "/v1/models"
# To a browser, the star stands for every header but this one.
_ANY_HEADER = {"Access-Control-Allow-Headers": "authorization, *"}
_MASK, _MAX_LOGGED_PARTS = "redacted", 100
_PR_SET_PDEATHSIG = 1
_LINGER = 1.0
# HAProxy has already refused a head that is past a front's limits.
_LIMITS = {"max_line_size": 2**17, "max_field_size": 2**17, "max_headers": 2000}


class Gateway:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._spool, self._affinity = folder, Spool(), Affinity()
        self._sessions, self._recorder = Sessions(), Recorder(folder)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        client, table = request.headers.get("x-forwarded-for", ""), self._folder.table()
        record = Record(client, request.method, _without_keys(request.path, table))
        try:
            return await self._answer(request, record, table)
        except Refusal as error:
            record.status = error.status
            body = error.body(is_anthropic=is_anthropic(request))
            return _json(body, error.status, error.headers | table.browser_headers)
        except (asyncio.CancelledError, ConnectionError):
            record.ender = "S" if record.ender == "S" else "C"
            raise asyncio.CancelledError from None  # aiohttp logs a traceback for any other.
        finally:
            self._recorder.add(record)

    async def close(self) -> None:
        await self._recorder.finish()
        await self._sessions.close()

    async def _answer(
        self, request: web.BaseRequest, record: Record, table: Table
    ) -> web.StreamResponse:
        path, reads = request.path, request.method in ("GET", "HEAD")
        if reads and path == "/health":
            record.status = 200
            return _json(b'{"status":"ok"}', 200, table.browser_headers)
        if table.keys is not None:
            if request.method == "OPTIONS":  # A browser asks this first, and with no key.
                record.status = 204
                return web.Response(status=204, headers=table.browser_headers | _ANY_HEADER)
            record.key = _key_name(request, table.keys)
        if reads and f"{path}/".startswith(f"{_MODELS}/"):
            listed, record.status = _models(table, path[len(_MODELS) + 1 :]), 200
            return _json(msgspec.json.encode(listed), 200, table.browser_headers)
        if request.method != "POST" or path not in ROUTES:
            lack = f"the gateway has no route {request.method} {path[:200]!r}"
            raise Refusal(404, f"{lack}. A client's base URL ends in /v1, as in GET {_MODELS}")
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "the body must not be compressed")
        with closing(Body(self._spool, table)) as body:
            body.expect(request.content_length or 0)
            if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await body.receive(request.content)
            fields = await body.fields(request.headers.get("content-type", ""))
            relay = Relay(
                request, body, fields, record, self._folder, self._sessions, self._affinity
            )
            return await relay.run()


def _key_name(request: web.BaseRequest, keys: dict[str, str]) -> str:
    """Returns the name of the request's key, or raises Refusal."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    for key in (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        if name := keys.get(_digest(key)):
            return name
    raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")


def _without_keys(path: str, table: Table) -> str:
    """Returns the path for the log. Some services take a key there, so a client may try that."""
    if path in ROUTES or not (keys := table.keys):
        return path
    parts = path.split("/")[:_MAX_LOGGED_PARTS]
    return "/".join(_MASK if _digest(part) in keys else part for part in parts)


def _digest(key: str) -> str:
    """Returns what is compared in place of a key, so that the time it takes tells nothing."""
    return hashlib.sha256(key.strip().encode(errors="replace")).hexdigest()


def _models(table: Table, name: str) -> dict[str, object]:
    """Returns the list, or the one that is named. Each has OpenAI's fields and Anthropic's."""

    def one(name: str) -> dict[str, object]:
        openai = {"id": name, "object": "model", "created": 0, "owned_by": "trtllmd"}
        return openai | {
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
        }

    if name:
        route_of(table, name)
        return one(name)
    return {"object": "list", "data": list(map(one, table.models)), "has_more": False}


def _json(body: bytes, status: int, headers: dict[str, str]) -> web.Response:
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def serve(folder: Folder, socket: str, told_to_end: asyncio.Event) -> None:
    gateway, loop = Gateway(folder), asyncio.get_running_loop()
    server = web.Server(
        gateway.handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        read_bufsize=2**12,
        **_LIMITS,  # type: ignore[arg-type]
    )
    # The daemon takes the socket's name as the sign that it listens.
    listener = await loop.create_unix_server(
        lambda: SmallReads(server()), f"{socket}.new", backlog=2**14
    )
    os.replace(f"{socket}.new", socket)
    await told_to_end.wait()
    while await asyncio.sleep(_LINGER, True) and server.connections:
        pass
    listener.close()
    await gateway.close()


def main() -> int:
    async def run() -> None:
        told_to_end = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told_to_end.set)
        await serve(Folder(sys.argv[1]), sys.argv[2], told_to_end)

    # Without its shim, no daemon could find this process again.
    procfs.LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(run())
    return 0
