"""Routes and metrics: today's servers are asked what the release's are."""

from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.planner.processes import running_planner
from testbed.processes import eventually


@pytest.fixture(scope="module")
def planners(_trees):
    with ExitStack() as stack:
        yield [stack.enter_context(running_planner(env=tree.env)).url for tree in _trees.values()]


def assert_same_statuses(http, routes, urls, **query):
    was, now = (
        {
            route[1]: http.request(route[0], url + route[1], params=query, timeout=30).status_code
            for route in routes
        }
        for url in urls
    )
    assert was and not {404, 405} & {*was.values()}, "these answers would not show that a route is there"
    assert now == was


def metrics(http, url):
    """Each metric's name with its type, and with each of its labels."""
    found = set()
    for family in text_string_to_metric_families(http.get(f"{url}/metrics", timeout=30).text):
        found.add((family.name, family.type))
        found |= {(sample.name, label) for sample in family.samples for label in sample.labels}
    return found


def test_a_seeds_routes_are_kept(old, new, http):
    routes = old.call("release_internals:seed_routes")
    seeds = [tree.call("replica:load") for tree in (old, new)]
    assert_same_statuses(http, routes, [seed["url"] for seed in seeds], seed_key=seeds[0]["key"])


def test_a_planners_routes_are_kept(old, planners, http):
    assert_same_statuses(http, old.call("release_internals:planner_routes"), planners)


def test_a_seeds_metrics_are_kept(old, new, http):
    old.call("replica:load")
    was, now = (metrics(http, tree.call("replica:load")["url"]) for tree in (old, new))
    assert was and was - now == set()


def test_a_planners_metrics_are_kept(old, planners, http):
    for url in planners:
        old.call("replica:load", planner=url, host="127.0.0.1")
        eventually(lambda url=url: http.get(f"{url}/rfork/v1/planner/seeds", timeout=30).json()["seeds"])
    was, now = (metrics(http, url) for url in planners)
    assert was and was - now == set()
