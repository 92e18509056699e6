import os

import pytest
from hypothesis import HealthCheck, settings

# gRPC's fork handlers can abort a child that the harness forks while a client is busy.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
pytest.register_assert_rewrite("tests.support")

from tests.support.daemon import Node  # noqa: E402
from tests.support.triton import Triton, find_mpi  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def make_node():
    """For a test that needs several daemons. It fails if one of them leaks or logs a traceback."""
    nodes = []

    def make():
        nodes.append(Node())
        return nodes[-1]

    yield make
    if faults := [fault for node in nodes for fault in node.close()]:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.fixture
def node(make_node):
    return make_node()


@pytest.fixture(params=[4, 5], ids="ompi{}".format)
def mpi(request, node):
    """Runs the test on each Open MPI, as `node`'s mpirun. Gives the major version.

    For one alone: `@pytest.mark.parametrize("mpi", [5], indirect=True)`.
    """
    node.settings["mpirun"] = find_mpi(request.param).mpirun
    return request.param


@pytest.fixture
def triton(node, mpi):
    return Triton(node.folder, find_mpi(mpi))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "triton" in getattr(item, "fixturenames", ()):
            item.add_marker("e2e")


def _refuse_skip(report):
    if report.skipped and os.environ.get("TRTLLMD_TESTS_MUST_RUN") == "1":
        report.outcome = "failed"
        report.longrepr = f"TRTLLMD_TESTS_MUST_RUN=1 allows no skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
