"""The gateway's parts that need no process."""

import asyncio
import json
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request
from hypothesis import given
from hypothesis import strategies as st

from tests.support.virtual_time import VirtualLoop
from trtllmd.front.gateway import LANES, process_socket, way_to
from trtllmd.front.request_log import parse
from trtllmd.gateway import spool
from trtllmd.gateway.affinity import Affinity
from trtllmd.gateway.errors import Refusal
from trtllmd.gateway.fields import read_fields
from trtllmd.gateway.record import Record
from trtllmd.gateway.relay import Relay
from trtllmd.gateway.table import Table, Upstream
from trtllmd.gateway.usage import Usage

KEYS = st.sampled_from(["model", "messages", "input", "prompt", "role", "previous_response_id"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.just("a"),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)
FORM = 'multipart/form-data; boundary="b"'


@given(st.dictionaries(KEYS, VALUES), st.just("a") | st.text(), st.booleans())
def test_only_the_top_level_model_is_found_and_changed(others, model, is_ascii):
    def text(model):
        return json.dumps(others | {"model": model}, ensure_ascii=is_ascii, indent=1).encode()

    data = text(model)
    found = read_fields(data, "application/json")
    assert found.model == model
    assert data[: found.start] + found.spell('x"y') + data[found.end :] == text('x"y')


@pytest.mark.parametrize(
    "data", [b'{"mod\\u0065l":"a"}', b'\xef\xbb\xbf{"model":"a"}', b'{"model":"b","model":"a"}']
)
def test_the_model_is_the_one_that_a_server_would_read(data):
    found = read_fields(data, "application/x-www-form-urlencoded")
    assert (found.model, data[found.start : found.end]) == ("a", b'"a"')


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        (b'name="file"; filename="x; name=model; y"', FORM),
        (b'filename="\\"; name=model;"; name=file', FORM),
        (b'name="Model"', FORM),
        (b"name=file", "multipart/form-data; title=é\udcff; Boundary=b; charset=utf-8"),
    ],
)
def test_only_the_part_named_model_gives_a_forms_model(other, kind):
    part = b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    data = part % (other, b"wrong") + part % (b'name="model"', b"right") + b"--b--"
    assert read_fields(data, kind).model == "right"


@pytest.mark.parametrize(
    ("data", "kind", "says"),
    [
        (b"", "", "not a JSON object"),
        (b'["model"]', "", "not a JSON object"),
        (b'{"model": "a"', "", "not a JSON object"),
        (b'{"model": "\xff"}', "", "not a JSON object"),
        (b'{"model": 1e999}', "", "not a JSON object"),
        (b'{"model": "a", "x": NaN}', "", "not a JSON object"),
        (b'{"model": "a", "x": "\\ude00"}', "", "not a JSON object"),
        (b'{"model": ["a"]}', "", "names no model"),
        (b'{"x": {"model": "a"}}', "", "names no model"),
        pytest.param(b'{"x":' + b"[" * 10**6, "", "nested too deeply", id="deep"),
        (b"--b\r\n", "multipart/form-data", "no boundary"),
        (b'--b\r\nContent-Disposition: a; filename="model"\r\n\r\na\r\n--b--', FORM, "no model"),
        pytest.param(b"--b\r\nA: b\r\n\r\nc\r\n" * 2000, FORM, "first 1000 parts", id="parts"),
    ],
)
def test_a_body_with_no_model_is_refused(data, kind, says):
    with pytest.raises(Refusal, match=says) as refusal:
        read_fields(data, kind)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        ('{"text":"\\"usage\\":{\\"prompt_tokens\\":9}"}', (None, None)),
        ('{"usage":{"prompt_tokens":7,"a":{"prompt_tokens":1},"completion_tokens":3}}', (7, 3)),
        ('{"usage": {"prompt_tokens": 7}, "data": [' + "0.5," * 2000 + "1]}", (7, None)),
        ('{"usage":{"total_tokens":7}}', (7, None)),
        ('{"usage":{"total_tokens":true}}', (None, None)),
        (
            'data: {"usage":null}\n\ndata: {"timings":{"cache_n":5,"prompt_n":2,"predicted_n":3}}',
            (7, 3),
        ),
        (
            'data: {"usage":{"input_tokens":2,"cache_read_input_tokens":5,"output_tokens":1}}\n\n'
            'data: {"usage":{"input_tokens":0,"output_tokens":3}}\n\n',
            (7, 3),
        ),
    ],
    ids=["quoted", "openai", "first", "rerank", "boolean", "llama.cpp", "anthropic"],
)
@pytest.mark.parametrize("size", [1, 7, 100, 10**6])
def test_usage_is_read_however_the_answer_is_cut(answer, counts, size):
    usage = Usage()
    for at in range(0, len(answer), size):
        usage.feed(answer[at : at + size].encode())
    assert (usage.input, usage.output) == counts


def test_a_conversation_leaves_only_a_replica_that_is_much_busier_or_gone():
    affinity, (a, b) = Affinity(), (Upstream(f"a-{number}.1", "") for number in (1, 2))
    affinity.remember("a", 5, b.slot)
    assert affinity.choose("a", [a], 5) == a
    with ExitStack() as requests:
        for _ in range(3):
            assert affinity.choose("a", [a, b], 5) == b
            requests.enter_context(affinity.counting(b))
        assert affinity.choose("a", [a, b], 5) == a
        assert affinity.choose("a", [a, b], 5, must_stay=True) == b
    assert affinity.choose("a", [a, b], 5) == b


class LaggingFront:
    """It says that a server is up, which the gateway's table has dropped."""

    status = 204

    def table(self):
        return Table({"a": "a"}, {"a": ()}, None, "", 0, 0)

    def socket(self, route):
        return route

    def to(self, socket):
        return self

    async def post(self, url, **_):
        return self

    async def __aenter__(self):
        pass

    async def __aexit__(self, *_):
        pass


def test_a_request_outwaits_a_daemon_that_hangs_between_the_table_and_haproxy():
    hang_timeout, slowest_start, front = 20, 60, LaggingFront()
    request, fields = make_mocked_request("POST", "/v1/completions"), SimpleNamespace(model="a")
    relay = Relay(request, None, fields, Record("", "POST", ""), front, front, Affinity())
    with closing(VirtualLoop()) as loop:
        began = loop.time()
        with pytest.raises(Refusal, match="has not been told"):
            loop.run_until_complete(relay.run())
        assert loop.time() - began > hang_timeout + slowest_start


def test_no_client_can_forge_or_overflow_a_line_of_the_log():
    record = Record("::1", "POST", "/x y\nrequest " + "é" * 999, key="k" * 255, model="my model")
    line = record.line().decode()
    request = parse(line.partition(" ")[2].removesuffix("\n"))
    assert line.count("\n") == 1 and len(line) < 1024
    assert (request.model, request.client, request.via_gateway) == ("my model", "::1", True)


@pytest.mark.parametrize("above", ["", "long" * 30])
def test_the_way_to_haproxys_folder_is_short_and_leads_to_its_successor(monkeypatch, above):
    with tempfile.TemporaryDirectory() as top:
        runtime_dir = Path(top, above, "run")
        (folder := runtime_dir / "launches/front").mkdir(parents=True)
        monkeypatch.chdir(folder)
        way = way_to(folder)
        shutil.rmtree(runtime_dir)
        folder.mkdir(parents=True)
        assert folder.samefile(way) and len(f"{way}/{process_socket(LANES - 1)}") <= 97


def test_bodies_that_the_disk_refuses_take_only_so_much_memory(monkeypatch):
    monkeypatch.setattr(spool, "_WITHOUT_DISK", 500_000)
    shared, table = spool.Spool(), Table({}, {}, None, "/dev/null/cache", 2**30, 2**30)

    def receive(body, count):
        pieces = [bytes(100_000)] * count
        content = SimpleNamespace(
            read_nowait=lambda: pieces.pop() if pieces else b"", at_eof=lambda: True
        )
        asyncio.run(body.receive(content))

    with shared.disk.thread, shared.memory.thread:
        with closing(spool.Body(shared, table)) as one, closing(spool.Body(shared, table)) as two:
            receive(one, 3)
            with pytest.raises(Refusal, match="can't be stored: Not a directory"):
                receive(two, 3)
        with closing(spool.Body(shared, table)) as later:
            receive(later, 5)
