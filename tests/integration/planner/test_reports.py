"""The reports that a planner keeps, in each store."""

import uuid

import pytest

from rfork.protocol.planner import REPORTS_ROUTE
from rfork.report import Attempt, Report
from testbed.planner.processes import running_planner
from testbed.processes import eventually


def leave(client, **fields):
    client.keep_report(uuid.uuid4().hex, None, Report(source="peer", **fields))
    client.flush()


def test_one_report_is_found_behind_many_pages_of_others(planner, connect, http):
    model = uuid.uuid4().hex
    for rank in range(120):
        report = {"source": "peer", "model": model, "rank": rank, "host": f"{model} [é] {rank}"}
        http.post(REPORTS_ROUTE, json={"id": uuid.uuid4().hex, "report": report}).raise_for_status()
    client = connect(planner)
    assert [kept.report.rank for kept in client.reports(model)] == list(range(119, -1, -1))
    assert [kept.report.rank for kept in client.reports(f"{model} [é] 0")] == [0]


def test_a_long_report_is_abridged_and_keeps_its_reason(planner, connect):
    client, model = connect(planner), uuid.uuid4().hex
    attempts = [Attempt(source=str(n), reason="stalled", detail="é" * 1000) for n in range(200)]
    leave(client, model=model, reason="stalled", detail="x" * 100_000, attempts=attempts)
    (kept,) = client.reports(model)
    assert kept.report.reason == "stalled" and kept.report.attempts[0] == attempts[0]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ('"seconds": NaN', 400),
        (f'"bytes": {10**400}', 400),
        ('"version": 2', 400),
        (f'"host": "{"h" * 70_000}"', 413),
    ],
    ids=["nan", "huge", "newer", "long"],
)
def test_a_bad_report_is_refused_and_spoils_no_answer(planner, connect, http, fields, status):
    body = f'{{"id": "{"a" * 32}", "report": {{"source": "peer", {fields}}}}}'
    assert http.post(REPORTS_ROUTE, content=body).status_code == status
    assert "a" * 32 not in [kept.id for kept in connect(planner).reports("*")]


@pytest.mark.slow
def test_a_report_made_during_an_outage_arrives_after_it(connect):
    with running_planner() as planner:
        client = connect(planner)
        planner.kill()
        leave(client, model="late")
        planner.start()
        eventually(lambda: list(connect(planner).reports("late")), 60)
