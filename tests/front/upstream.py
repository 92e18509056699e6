"""A server to put behind a front: `python upstream.py NAME HOST PORT [GRPC_PORT]`.

/           answers NAME               /digest   the SHA-256 of the body
/gate/KEY   answers once KEY is open   /events/KEY   one event, then another once KEY is open
/open/KEY   opens it                   /seen     the paths that were asked for
/fail       500                        /socket   a WebSocket that echoes
/flood      an answer with no end      /ANY/hang-up  closes the connection
/peer       the caller's port          /headers  the request's headers

gRPC, of plain bytes: /t/Name, Digest, Fail, Crash, Gate and Events (given a KEY), Echo (a stream).
"""

import asyncio
import collections
import contextlib
import hashlib
import sys

from aiohttp import web

NAME, HOST, PORT, *GRPC_PORT = sys.argv[1:]
gates, seen = collections.defaultdict(asyncio.Event), []


async def handle(request):
    _, verb, key = f"{request.path}/".split("/")[:3]
    if verb == "seen":
        return web.json_response(seen)
    seen.append(request.path)
    if key == "hang-up":
        request.transport.close()
    if verb == "socket":
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data)
        return socket
    if verb == "events":
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(b"data: first\n")
        await gates[key].wait()
        await stream.write(b"data: last\n")
        return stream
    if verb == "flood":
        stream = web.StreamResponse()
        await stream.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await stream.write(bytes(65536))
        return stream
    if verb == "headers":
        return web.json_response([(name.lower(), text) for name, text in request.headers.items()])
    if verb == "open":
        gates[key].set()
    if verb == "gate":
        await gates[key].wait()
    answers = {
        "digest": hashlib.sha256(await request.content.read()).hexdigest(),
        "peer": str(request.transport and request.transport.get_extra_info("peername")[1]),
    }
    return web.Response(text=answers.get(verb, NAME), status=500 if verb == "fail" else 200)


async def serve_grpc(port):
    import grpc

    async def name(request, context):
        return NAME.encode()

    async def gate(key, context):
        seen.append(f"/t/Gate/{key.decode()}")
        await gates[key.decode()].wait()
        return NAME.encode()

    async def fail(request, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, "no such model")

    async def crash(request, context):
        await context.abort(grpc.StatusCode.INTERNAL, "the engine is dead")

    async def digest(request, context):
        return hashlib.sha256(request).hexdigest().encode()

    async def events(key, context):
        yield b"first"
        await gates[key.decode()].wait()
        yield b"last"

    async def echo(requests, context):
        async for request in requests:
            yield request

    methods = {
        "Name": grpc.unary_unary_rpc_method_handler(name),
        "Gate": grpc.unary_unary_rpc_method_handler(gate),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Crash": grpc.unary_unary_rpc_method_handler(crash),
        "Digest": grpc.unary_unary_rpc_method_handler(digest),
        "Events": grpc.unary_stream_rpc_method_handler(events),
        "Echo": grpc.stream_stream_rpc_method_handler(echo),
    }
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])
    server.add_insecure_port(f"[{HOST}]:{port}" if ":" in HOST else f"{HOST}:{port}")
    await server.start()
    return server


async def main():
    servers = [await serve_grpc(port) for port in GRPC_PORT]
    runner = web.ServerRunner(
        web.Server(handle, max_line_size=2**17, max_field_size=2**17, max_headers=2000)
    )
    await runner.setup()
    await web.TCPSite(runner, HOST, int(PORT)).start()
    print("listening", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it ends with the test run
    await asyncio.gather(*(server.stop(0) for server in servers))


asyncio.run(main())
