"""What concerns a whole test run."""

import pytest

from tests.cluster.harness import lifecycle


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the quick tests, then the slow ones, then the cluster's, so that a cheap failure shows first."""

    def cost(item):
        return 2 if item.get_closest_marker("cluster") else 1 if item.get_closest_marker("slow") else 0

    items.sort(key=cost)


def pytest_sessionfinish(session):
    # Under xdist only the controller, which outlives every worker, may stop the cluster.
    if not hasattr(session.config, "workerinput"):
        lifecycle.down_if_abandoned()
