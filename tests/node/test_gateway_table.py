"""What the gateway is told of its servers, at every moment of a change."""

import asyncio
import json

import pytest

from tests.support.memory import MemoryGroup
from tests.support.scenes import web
from trtllmd.common.errors import ConfigError
from trtllmd.gateway.table import TABLE
from trtllmd.node.fronts import gateway_processes


class SlowToList(MemoryGroup):
    async def answer(self, path, body, headers):
        await asyncio.sleep(0.9 if path == "/v1/models" else 0)
        return await super().answer(path, body, headers)


def test_a_server_that_is_replaced_while_another_lists_its_models_is_not_offered_with_no_key(sim):
    def reload(version):
        def slot(name, load):
            health = {"headers": {"Authorization": f"Bearer key-{version}"}}
            flags = f"--v={version}", f"--load={load}"
            return web(*flags, name=name, front=None, gateway=True, health=health)

        sim.write(slot("a", 3) | slot("b", 3.5))
        sim.path.write_text(f"{sim.path.read_text()}\n[gateway]\nport = 9000\n")
        return sim.begin(sim.node.reloader.reload(0, wait=True))

    sim.backend.new_group = SlowToList
    sim.start({})
    sim.wait(reload(1))
    sim.sleep(5)
    change, keys = reload(2), set()
    while not change.done():
        sim.sleep(0.05)
        table = json.loads((sim.node.paths.front_folder / TABLE).read_text())
        keys |= {(one["name"], *one["headers"].values()) for one in table["upstreams"]["b"]}
    assert keys == {("b.1", "Bearer key-1"), ("b.2", "Bearer key-2")}


def test_the_gateway_can_come_back_while_the_proxy_is_still_closing_its_port(sim):
    def reload(table):
        sim.write({})
        sim.path.write_text(f"{sim.path.read_text()}\n{table}")
        sim.wait(sim.node.reloader.reload(0))

    sim.start({})
    reload("[gateway]\nport = 9000\n")
    sim.sleep(5)
    sim.proxy.seconds_to_serve = 8
    sim.backend.obstacles[9000] = "port 9000 is held by pid 1 (haproxy)"
    reload("")
    reload("[gateway]\nport = 9000\n")
    assert sim.node.config.node.gateway.port == 9000
    reload("")
    sim.sleep(60)
    with pytest.raises(ConfigError, match=r"toml:\d+: gateway.port: port 9000 is held"):
        reload("[gateway]\nport = 9000\n")
    sim.backend.obstacles[0] = "127.0.0.9 is not an address of this host"
    with pytest.raises(ConfigError, match=r"toml:\d+: gateway.address: 127.0.0.9 is not"):
        reload('[gateway]\nport = 9001\naddress = "127.0.0.9"\n')


def test_a_warning_about_the_table_goes_with_the_gateway(sim):
    sim.start({})
    (sim.node.paths.front_folder / TABLE).mkdir(parents=True)
    for table, is_warned_of in (("[gateway]\nport = 9000\n", True), ("", False)):
        sim.write({})
        sim.path.write_text(f"{sim.path.read_text()}\n{table}")
        sim.wait(sim.node.reloader.reload(0))
        sim.sleep(1)
        assert ("table can't be written" in str(sim.node.status.warnings())) == is_warned_of


def test_a_gateway_that_hangs_is_killed_and_replaced(sim, monkeypatch):
    hangs = [3]
    monkeypatch.setattr(
        gateway_processes, "until_hung", lambda *_: asyncio.sleep(hangs.pop() if hangs else 9999)
    )
    sim.gateway_port = 9000
    sim.start({})
    sim.sleep(10)
    assert [group.running for group in sim.backend.groups] == [False, True]
    assert sim.node.status.warnings() == ["the gateway hung, and was killed; starting another"]
