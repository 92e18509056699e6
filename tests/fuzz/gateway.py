"""Each target returns an input, and a check of what the gateway makes of it."""

import asyncio
import json
import re
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

from aiohttp import StreamReader

from tests.fuzz.mutations import cut, mutated
from trtllmd.gateway.errors import Refusal
from trtllmd.gateway.fields import read_fields
from trtllmd.gateway.spool import Body, Spool
from trtllmd.gateway.usage import Usage

KEYS = [b"model", b"model", rb"mod\u0065l", b"Model", b"messages", b"input", b"prompt", b"role"]
KEYS += [b"previous_response_id", b"x", b""]
STRINGS = [b'"a"', b'"user"', b'""', '"é😀"'.encode(), rb'"\ud83d\ude00"', rb'"\"model\":\"b\""']
STRINGS += [rb'"\\"', rb'"\u0000\/"']
SCALARS = [*STRINGS, b"null", b"true", b"-0", b"1.5e3", b"1e999", b"9" * 30]
JSON_PIECES = [*SCALARS, *(bytes([one]) for one in b'{}[]",:\\ \n\0\xff'), b'"model":', b'{"a":']
JSON_PIECES += [b"\xef\xbb\xbf", rb"\ud83d", rb"\ude00", rb"\u", b"NaN", b"-Infinity"]
FORM = "multipart/form-data; boundary=b0"
FORM_PIECES = [b"\r\n", b"\r\n\r\n", b"--b0", b"\r\n--b0\r\n", b"--", b'name="model"', b";", b'"']
FORM_PIECES += [b" ", b"\xff", b"Content-Disposition: form-data"]
OTHER_PARTS = [b'name="file"; filename="model"', b'name="model2"', b"name=models", b'name="Model"']
OTHER_PARTS += [b'name="file"; filename="a; name=model; b"', b'filename="\\"; name=model;"; name=f']
MODEL_PARTS = [b'name="model"', b"name=model", b'NAME="model" ', b'a="b;c";name="model"; d=e']
USAGE_PIECES = [*JSON_PIECES, b'"usage":{', b'"timings":{', b"-1"]
USAGE_PIECES += [b'"usage":{"total_tokens":%s}' % one for one in SCALARS]


def _object(random, depth):
    gap = random.choice((b"", b"", b" ", b"\r\n\t"))
    keys = random.choices(KEYS, k=random.randint(0, 5))
    pairs = (b'"%s"%s:%s%s' % (key, gap, gap, _value(random, depth)) for key in keys)
    return b"%s{%s%s}" % (gap, b",".join(pairs), gap)


def _value(random, depth):
    kind = random.random() if depth else 1
    if kind < 0.15:
        return _object(random, depth - 1)
    if kind < 0.3:
        return b"[%s]" % b",".join(_value(random, depth - 1) for _ in range(random.randint(0, 4)))
    return random.choice(random.choice((STRINGS, SCALARS)))


def _read(data, content_type):
    """Returns None for a refusal, which must be one that a client can be sent."""
    try:
        return read_fields(data, content_type)
    except Refusal as refusal:
        assert json.loads(refusal.body(is_anthropic=False))["error"]["code"] == 400
        return None


def _loaded(data, errors="strict"):
    """Returns what a server in Python would read, or None."""
    try:
        return json.loads(data.decode("utf-8-sig", errors))
    except (ValueError, RecursionError):
        return None


def _is_strict(data):
    """Python also takes NaN, Infinity and half a surrogate pair, which the gateway refuses."""
    constants = []
    pairs = json.loads(data, parse_constant=constants.append, object_pairs_hook=list)
    return not constants and not re.search("[\ud800-\udfff]", json.dumps(pairs, ensure_ascii=False))


def json_body(random):
    data = _object(random, 3)
    data = mutated(random, data, JSON_PIECES, 500) if random.random() < 0.6 else data

    def check():
        found, loaded = _read(data, "application/json"), _loaded(data)
        model = loaded.get("model") if isinstance(loaded, dict) else None
        if not found:
            assert not (isinstance(model, str) and _is_strict(data)), "a good body was refused"
            return
        # Bad UTF-8 in what the gateway skips is for the server to refuse.
        loaded = _loaded(data, "replace")
        assert found.model == loaded["model"]
        renamed = data[: found.start] + found.spell('x"é') + data[found.end :]
        assert repr(_loaded(renamed, "replace")) == repr(loaded | {"model": 'x"é'})

    return data, check


def form_body(random):
    def part(names, value):
        head = random.choice((b"", b"Content-Type: text/plain; name=model\r\n"))
        head += random.choice((b"Content-Disposition", b"content-disposition"))
        return b"--b0\r\n%s: form-data; %s\r\n\r\n%s\r\n" % (head, random.choice(names), value)

    values = b"", b"other", b'Content-Disposition: form-data; name="model"\r\n\r\nb', b"--b\r\n"
    parts = [part(OTHER_PARTS, random.choice(values)) for _ in range(random.randint(0, 3))]
    if model := random.choice((None, "a", "é/b c")):
        parts.insert(random.randint(0, len(parts)), part(MODEL_PARTS, model.encode()))
    whole = random.choice((b"", b"a preamble\r\n")) + b"".join(parts) + b"--b0--\r\n"
    data = mutated(random, whole, FORM_PIECES, 10_000) if random.random() < 0.5 else whole
    kind = mutated(random, FORM, ["*", "=", '"', "'", ";", "%", "é", "\udcff", "0", "utf-8"])
    kind = kind if random.random() < 0.2 else FORM

    def check():
        found = _read(data, kind)
        if (data, kind) == (whole, FORM):
            assert (found and found.model) == model
        if found:
            renamed = data[: found.start] + found.spell("new") + data[found.end :]
            assert read_fields(renamed, kind).model == "new"

    return kind.encode(errors="replace") + b"\n" + data, check


def spooled_body(random):
    """A body reads the same from disk as from memory, and gives its room back."""
    padding = b" " * random.choice((0, 2**16 - random.randint(0, 200), random.randint(0, 400_000)))
    data = _object(random, 2)
    data = mutated(random, data, JSON_PIECES) if random.random() < 0.2 else data
    data = data.replace(b":", b":" + padding, 1) if random.random() < 0.5 else data + padding
    pieces, is_announced = cut(random, data), random.random() < 0.5
    most = random.choice((2**20, len(data), len(data) - 1))
    table = SimpleNamespace(
        body_max_size=most, spool_max_size=2**20, spool_dir=tempfile.gettempdir()
    )

    async def relayed(body):
        content = StreamReader(Mock(), 2**20, loop=asyncio.get_running_loop())
        body.expect(len(data) if is_announced else 0)
        receiving = asyncio.ensure_future(body.receive(content))
        for piece in pieces:
            content.feed_data(piece)
            await asyncio.sleep(0)
        content.feed_eof()
        await receiving
        sent, size = body.naming(await body.fields(""), "new")
        sent = sent if isinstance(sent, bytes) else b"".join([piece async for piece in sent])
        assert len(sent) == size
        return sent

    def check():
        found, spool = _read(data, ""), Spool()
        expected = data[: found.start] + b'"new"' + data[found.end :] if found else 400
        body = Body(spool, table)
        try:
            result = asyncio.run(relayed(body))
        except Refusal as refusal:
            result = refusal.status
        body.close()
        spool.disk.thread.shutdown()
        assert result == (413 if len(data) > most else expected)
        assert spool.size == 0

    return data, check


def answer(random):
    counts = random.randint(1, 10**6), random.randint(1, 10**6)
    key, *names = random.choice(
        (
            ("usage", "prompt_tokens", "completion_tokens"),
            ("usage", "input_tokens", "output_tokens"),
            ("timings", "prompt_n", "predicted_n"),
        )
    )
    text = mutated(random, b'"usage":{"prompt_tokens":1}', USAGE_PIECES, 9000)
    events = [{"text": text.decode(errors="replace"), "usage": None}] * random.randint(0, 3)
    events.insert(random.randint(0, len(events)), {key: dict(zip(names, counts, strict=True))})
    indent, is_ascii = random.choice((None, 2)), random.random() < 0.5
    lines = (json.dumps(event, indent=indent, ensure_ascii=is_ascii) for event in events)
    whole = "".join(f"data: {line}\n\n" for line in lines).encode()
    data = mutated(random, whole, USAGE_PIECES, 9000) if random.random() < 0.5 else whole
    pieces = cut(random, data)

    def read(pieces):
        usage = Usage()
        for piece in pieces:
            usage.feed(piece)
        return usage.input, usage.output

    def check():
        found = read(pieces)
        assert all(count is None or (type(count) is int and count >= 0) for count in found)
        assert found == (counts if data == whole else read([data]))

    return data, check
