"""A load's phases add up, and it keeps one file."""

import threading
import time

import pytest

from rfork.errors import ForkError, Reason
from rfork.report import Report
from rfork.report.journal import Journal
from rfork.report.timeline import Timeline


def test_phases_that_overlap_on_two_threads_add_up_to_the_whole():
    journal, began, done = Journal("m"), threading.Event(), threading.Event()

    def fetch_ahead():
        with journal.phase("transfer"):
            began.set()
            done.wait(30)

    thread = threading.Thread(target=fetch_ahead)
    with journal.phase("process"), journal.phase("checkpoint"):
        thread.start()
        began.wait(30)
        time.sleep(0.05)
    done.set()  # The phase that began last ends last, too.
    thread.join()
    time.sleep(0.05)
    upper_bound = journal.elapsed
    report = journal.finish(None, upper_bound)
    assert list(report.phases) == ["process", "checkpoint", "transfer", "other"]
    assert min(report.phases.values()) >= 0 and min(report.phases["transfer"], report.phases["other"]) >= 0.05
    assert sum(report.phases.values()) == pytest.approx(upper_bound) == report.seconds


def test_a_report_file_is_updated_as_the_start_and_the_seed_go_on(tmp_path):
    def saved():
        (file,) = tmp_path.iterdir()
        return Report.model_validate_json(file.read_bytes())

    journal, stages = Journal("m"), {"weights": 1}
    journal.timeline_of = lambda _: Timeline(
        started_at=0, ready="warm_up" in stages, seconds=sum(stages.values()), stages=stages
    )
    phases = dict(journal.finish(tmp_path).phases)
    assert (saved().timeline.ready, saved().timeline.seconds) == (False, 1)
    stages["warm_up"] = 2
    journal.save_timeline()
    assert (saved().timeline.ready, saved().timeline.seconds) == (True, 3)

    journal.not_seeding(ForkError(Reason.WEIGHTS_CHANGED, "they were updated"))
    assert saved().not_seeding.reason == "weights_changed"
    with journal.phase("publish"):
        journal.offered("loaded", 1, 0)
    assert (saved().not_seeding, saved().phases) == (None, phases)
