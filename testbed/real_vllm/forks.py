"""Instances that load through rfork, and their reports."""

import itertools
import json

from testbed.real_vllm import workers


def as_on_a_gpu():
    """A `prepare` hook: weights stay in their parameters, so the processed layout may be used."""
    from rfork.vllm import processed_layout

    workers.without_onednn()
    processed_layout.keeps_weights_in_parameters = lambda device: True


def status(worker):
    """What this process offers, as a peer sees it."""
    from rfork.vllm import agents

    return agents.of(worker.get_model()).node.seeder.status().model_dump()


class Forks:
    """`forks(model, settings, **options)` starts an instance that has `reports()`."""

    def __init__(self, start, folder):
        self._start = start
        self._folders = (folder / f"reports-{number}" for number in itertools.count())

    def __call__(self, model, settings=None, **options):
        folder = next(self._folders)
        config = {"report_dir": str(folder), **(settings or {})}
        instance = self._start(model, load_format="rfork", model_loader_extra_config=config, **options)

        def reports(occasion="start"):
            instance.wait_ready()
            found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
            found = [report for report in found if report["occasion"] == occasion]
            found.sort(key=lambda report: report["started_at"])
            return sorted(found, key=lambda report: (report["identity"].get("role", ""), report["rank"]))

        instance.reports = reports
        return instance

    def seed(self, model, settings=None, **options):
        """One that has read storage and seeds."""
        instance = self(model, settings, **options)
        for report in instance.reports():
            assert (report["source"], report["not_seeding"]) == ("storage", None), report
        return instance


def assert_forked(instance, layout="loaded", count=1):
    outcomes = [(report["source"], report["layout"], report["detail"]) for report in instance.reports()]
    assert outcomes == [("peer", layout, "")] * count


def assert_read_storage(instance, *reasons):
    outcomes = [(report["source"], report["reason"]) for report in instance.reports()]
    assert outcomes == [("storage", reason) for reason in reasons], instance.reports()
