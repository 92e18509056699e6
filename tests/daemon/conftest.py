import pytest

from tests.support.programs import program


@pytest.fixture
def port(node):
    node.settings["haproxy"] = program("haproxy")
    return node.ports.take()
