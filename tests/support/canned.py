"""A stand-in for the daemon's API that gives canned answers, for trtllmctl's own tests."""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

TRTLLMCTL = str(Path(sys.executable).with_name("trtllmctl"))
NOW = 1_800_000_000


def slot(name="slot-1", state="ready", gpus=(0,), **more):
    empty = ("replica_set", "reason", "uptime", "loading_seconds", "last_load_seconds", "flapping")
    empty += ("drift", "last_failure", "next_try", "load", "front", "on_demand", "other_copy")
    model = more.pop("model", None)
    ports = more.pop("ports", {"http": 8000, "grpc": 8001, "metrics": 8002})
    return {
        **dict.fromkeys(empty),
        "name": name,
        "state": state,
        **({"model": {"name": model, "revision": None}} if model else {}),
        "wanted": state != "stopped",
        "since": NOW - 90,
        "restarts": 0,
        "launch": 1,
        "gpus": [{"index": index, "uuid": f"GPU-{index}"} for index in gpus],
        "ports": ports,
        "listens": list(ports),
        "warnings": [],
        **more,
    }


def status(*slots, **daemon):
    usual = {"pid": 1, "version": "1.0", "gpu_source": "nvml", "stopping": False, "warnings": []}
    return {"daemon": usual | {"pulls": []} | daemon, "slots": list(slots)}


def failure(**more):
    return {
        "cause": "the GPU ran out of memory",
        "rank": 2,
        "launch": 1,
        "evidence": ["[rank 2] E1225 04:14:19.078332 26362 model.cc:692] CUDA out of memory"],
        "advice": "Use more GPUs.",
        "time": NOW - 90,
        "phase": "load",
        "exit_code": 1,
        "signal": None,
        "error": "",
        "action": "gave up: another try would fail too",
        **more,
    }


def event(message, kind="state", **more):
    usual = {"seq": 1, "time": NOW - 90, "slot": "a", "uid": None, "state": None}
    return {**usual, "kind": kind, "message": message, **more}


class Canned:
    """`answers[path]` is a dict (JSON), a list (a stream), (status, dict), or gives one of these.

    A stream that ends in `...` stays open, and one that ends in `EOFError` is cut off.
    """

    def __init__(self, path):
        self.path = str(path)
        self.answers = {}
        self.requests = []

    async def handle(self, request):
        self.requests.append((request.path_qs, json.loads(await request.read() or "null")))
        answer = self.answers.get(request.path, (404, {"error": "there is no such slot"}))
        if callable(answer):
            answer = await asyncio.to_thread(answer)
        if not isinstance(answer, list):
            code, body = answer if isinstance(answer, tuple) else (200, answer)
            return web.json_response(body, status=code)
        response = web.StreamResponse()
        await response.prepare(request)
        for item in answer:
            if item is ...:
                await asyncio.Event().wait()
            elif item is EOFError:
                request.transport.close()
            else:
                await response.write(item if isinstance(item, bytes) else _line(item))
        return response


def _line(item):
    return json.dumps(item).encode() + b"\n"


@contextmanager
def serving(path):
    canned, loop = Canned(path), asyncio.new_event_loop()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", canned.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.UnixSite(runner, canned.path).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield canned
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()
