"""What `rfork explain` shows of a whole start."""

import json

import pytest

from rfork import Reason
from rfork.engine.timeline import savings_of
from rfork.report import CacheOutcome, Report
from rfork.report.timeline import Saving, Timeline
from testbed.cli import HOSTILE_NAME, lines_with, run

COLD = {"imports": 20, "weights": 4, "caches": 0, "compilation": 60, "warm_up": 12}
WARM = {"imports": 20, "weights": 4, "compilation": 8}


def start(stages, compiled, graphs=0, **fields):
    timeline = Timeline(
        started_at=0, ready=True, seconds=sum(stages.values()), stages=stages, graphs_compiled=graphs
    )
    caches = {"compiled": CacheOutcome(**compiled)} | fields.pop("caches", {})
    report = Report(**{"source": "peer"} | fields, caches=caches, timeline=timeline)
    timeline.savings = savings_of(report, timeline)
    return report


def test_explain_draws_bars_and_says_what_would_save_most():
    report = start(COLD, {"source": "origin", "reason": "no_cache_key"}, 1)
    done = run("explain", "-", input=report.to_json(), env={"PYTHONIOENCODING": "utf-8"})
    bars = {line.split()[0]: line for line in done.stdout.splitlines() if "█" in line}
    assert {name: bar.count("█") for name, bar in bars.items()} == {n: s / 2 for n, s in COLD.items() if s}
    assert bars["compilation"].index("█") == len(bars["weights"])
    assert lines_with(done, "total 96.0 s") and lines_with(done, "cache compiled: miss (no_cache_key)")
    assert lines_with(done, "would save up to 60.0 s of compilation", Reason.NO_CACHE_KEY.remedy)
    assert "#" * 30 in run("explain", "-", input=report.to_json(), env={"PYTHONIOENCODING": "ascii"}).stdout


def test_explain_compares_starts_on_one_scale(tmp_path):
    (tmp_path / "b.json").write_bytes(start(COLD, {"source": "origin"}, 1, started_at=1).to_json())
    (tmp_path / "a.json").write_bytes(start(WARM, {"source": "peer"}, started_at=2).to_json())
    done = run("explain", "--compare", tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert lines_with(done, f"compilation 60.0 s {'#' * 15} 8.0 s ##") and lines_with(
        done, "total 96.0 s 32.0 s"
    )
    assert lines_with(done, "compiled: hit, from a peer") and lines_with(done, "compiled no graph")
    done = run("explain", "--compare", "-", input=Report(source="peer").to_json())
    assert done.returncode == 1 and "no report has a timeline" in done.stderr


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (start(WARM, {"source": "peer"}), []),
        (start(WARM, {"source": "local"}), []),
        (start({"imports": 20}, {"source": "off"}), []),
        (start(COLD, {"source": "off"}, 1), [("compilation", 60, "RFORK_CACHE_KEY")]),
        (start(COLD, {"source": "peer"}, 1), [("compilation", 60, "did not accept")]),
        (start(WARM | {"caches": 50}, {"source": "peer"}), [("caches", 50, "rfork-seed")]),
        (
            start(
                COLD,
                {"source": "origin", "reason": "no_seed"},
                source="storage",
                reason="unauthorized",
                phases={"storage": 90, "build": 2},
                caches={"model_info": CacheOutcome(source="origin", seconds=9)},
            ),
            [("weights", 90, "token"), ("compilation", 60, "rfork-seed"), ("model_info", 9, "rfork-seed")],
        ),
    ],
)
def test_savings_are_listed_with_the_largest_first(report, expected):
    for saving, (name, seconds, word) in zip(report.timeline.savings, expected, strict=True):
        assert (saving.name, saving.seconds) == (name, seconds) and word in saving.advice


def test_a_timeline_stays_text_and_its_numbers_are_checked(tmp_path):
    text = HOSTILE_NAME
    outcome = CacheOutcome(source="peer", reason=text, detail=text, entries={text: 1})
    report = start({text: 1}, {"source": "peer"}, caches={text: outcome}, host=text, model=text)
    report.timeline.savings = [Saving(name=text, seconds=1, advice=text)]
    (tmp_path / "hostile.json").write_bytes(report.to_json())
    (tmp_path / "empty.json").write_bytes(start({}, {"source": "peer"}).to_json())
    for number, seconds in enumerate((-1, 1e308, float("nan"))):
        document = report.model_dump()
        document["timeline"]["stages"] = {"imports": seconds}
        (tmp_path / f"{number}.json").write_text(json.dumps(document))
    for flags in ((), ("--compare",)):
        done = run("explain", *flags, tmp_path)
        assert all(line.isprintable() for line in done.output.split("\n")) and r"m\x1b[2J" in done.stdout
        assert len(lines_with(done, "not a valid rfork report", "timeline.stages.imports")) == 3
