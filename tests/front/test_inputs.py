"""What is refused before HAProxy sees it."""

from dataclasses import replace

import pytest

from trtllmd.front import totals
from trtllmd.front.haproxy import Haproxy
from trtllmd.front.program import unfit
from trtllmd.front.routes import FrontError, Route, Server

SERVER = Server("chat.1", "127.0.0.1", 8000, None)
ROUTE = Route("chat", "127.0.0.1", 9000, None, 300, (SERVER,), True, "", 5)


@pytest.mark.parametrize(
    "routes",
    [
        [replace(ROUTE, name="a b")],
        [replace(ROUTE, name="a\n")],
        [replace(ROUTE, address="localhost")],
        [replace(ROUTE, address="::1%a;b")],
        [replace(ROUTE, grpc_port=0)],
        [replace(ROUTE, servers=(replace(SERVER, name="a;reload"),))],
        [replace(ROUTE, servers=(replace(SERVER, host="127.0.0.1 backup"),))],
        [ROUTE, replace(ROUTE, port=9001)],
    ],
)
def test_a_name_or_address_that_is_more_than_a_word_is_refused(tmp_path, routes):
    with pytest.raises(FrontError):
        Haproxy(tmp_path).write(routes)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("says", "cause"),
    [
        ("HAProxy version 2.6.12-1 2023/03/28\nFeature list : +EPOLL +LUA", None),
        ("HAProxy version 3.10-dev1\nFeature list : +LUA -QUIC", None),
        ("HAProxy version 2.4.24\nFeature list : +LUA", "is HAProxy 2.4, which is too old"),
        ("HA-Proxy version 1.8.27", "is HAProxy 1.8, which is too old"),
        ("HAProxy version 3.0.1\nFeature list : +EPOLL -LUA", "was built without Lua"),
        ("HAProxy version 2.8.0-fdd8154\nFeature list : +LUA", "is HAProxy 2.8.0, which hangs"),
        ("HAProxy version 3.0.0\nFeature list : +LUA", "is HAProxy 3.0.0, which hangs"),
        ("HAProxy version 2.8.10\nFeature list : +LUA", None),
        ("nginx", "names no version of HAProxy"),
    ],
)
def test_an_unfit_haproxy_is_told_with_the_way_out(tmp_path, says, cause):
    program = tmp_path / "haproxy"
    program.write_text(f"#!/bin/sh\necho '{says}'\n")
    program.chmod(0o755)
    found = unfit(str(program))
    assert found is None if cause is None else cause in found and "apt install haproxy" in found


def test_a_missing_haproxy_is_told(tmp_path):
    assert "was not found. Install HAProxy" in unfit(str(tmp_path / "haproxy"))


@pytest.mark.parametrize("text", ["", "[]", '{"a": 1}', '{"a": {"b": {"c": "d"}}}'])
def test_damaged_totals_are_dropped(text):
    assert totals.parse(text) == {}
