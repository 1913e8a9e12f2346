from contextlib import ExitStack, closing

import pytest

from rfork.discovery.planner.client import Planner
from rfork.settings import Settings
from testbed.planner.processes import running_planner, running_redis
from testbed.planner.samples import http_to


@pytest.fixture(scope="package", params=["memory", "redis"])
def planner(request):
    """Shared between tests, which keep apart by using new identities."""
    with ExitStack() as stack:
        store = stack.enter_context(running_redis()).url if request.param == "redis" else "memory"
        yield stack.enter_context(running_planner("--store", store))


@pytest.fixture
def http(planner):
    with http_to(planner.url) as client:
        yield client


@pytest.fixture
def connect():
    """Makes clients of the given planners, and closes them."""
    with ExitStack() as stack:

        def make(*planners, **settings):
            given = {"planner": [planner.url for planner in planners]} | settings
            return stack.enter_context(closing(Planner(Settings.resolve(given))))

        yield make
