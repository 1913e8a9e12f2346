import codecs
import json

import pytest

import rfork
from rfork import Reason
from rfork.protocol.messages import REPORTS_ROUTE
from rfork.report import Attempt, Report
from testbed.cli import get, lines_with, load, model, run
from testbed.processes import free_port


def test_explain_tells_why_a_replica_read_storage(keep, tmp_path):
    far = keep(rfork.serve(model(), "other", weights_version="v0"))
    near = keep(rfork.serve(model(), "m", weights_version="v1"))
    dead = f"http://127.0.0.1:{free_port()}"
    keep(load("m", seeds=[far.url, dead, near.url], report_dir=tmp_path))
    done = run("explain", env={"RFORK_REPORT_DIR": str(tmp_path)})
    assert done.returncode == 0
    lines = lines_with(done)
    assert "read storage in" in lines[0]
    nearest = lines.index(f"nearest seed {near.url}, which differs in:")
    assert lines[nearest + 2] == "weights_version (not set) v1"
    assert [line.split()[2] for line in lines_with(done, "passed over")] == [near.url, dead, far.url]
    assert "name m other" in lines
    assert lines_with(done, Reason.IDENTITY_MISMATCH.remedy) and lines_with(done, Reason.UNREACHABLE.remedy)


def test_explain_asks_this_hosts_seeds_or_the_one_named(keep):
    first, second = keep(load("m")), keep(load("m"))
    elsewhere = f"127.0.0.1:{free_port()}"
    done = run("explain", env={"RFORK_SEEDS": elsewhere, "RFORK_PLANNER": elsewhere})
    assert done.returncode == 0
    assert [line.split(": ")[1].split()[0] for line in lines_with(done, "m rank 0")] == ["read", "forked"]
    done = run("explain", second.url.removeprefix("http://"))
    assert lines_with(done, f"read 256.00 KiB from {first.url}") and "storage" not in done.output


def test_explain_reads_a_seeds_list_from_standard_input(keep):
    seed = keep(load("m"))
    assert lines_with(run("explain", "-", input=get(seed.url + REPORTS_ROUTE).content), "why no_seed")


def test_explain_tells_of_a_failed_load_and_of_a_replica_that_does_not_seed(keep, tmp_path):
    with pytest.raises(rfork.ForkError):
        rfork.fork(model(), "absent", report_dir=tmp_path)
    busy_port = keep(rfork.serve(model(), "m")).url.rpartition(":")[2]
    keep(load("m", listen_port=busy_port, report_dir=tmp_path))
    done = run("explain", tmp_path)
    assert lines_with(done, "absent rank 0", "FAILED")
    assert lines_with(done, "not seeding cannot_listen") and lines_with(done, Reason.CANNOT_LISTEN.remedy)


def test_time_lost_counts_seeds_that_stalled_together_once(tmp_path):
    stalls = [Attempt(source=name, reason="stalled", detail="", seconds=10) for name in "ab"]
    phases = {"discover": 10, "wait": 2.5, "storage": 90}
    report = Report(source="storage", reason="stalled", phases=phases, attempts=stalls)
    done = run("explain", "-", input=report.to_json())
    assert lines_with(done, "time lost 12.50 s") and lines_with(done, "passed over b after 10.00 s")


def test_unknown_codes_and_fields_and_an_absurd_time_are_tolerated():
    report = {"source": "storage", "reason": "cosmic_rays", "mood": "fine", "started_at": 1e30}
    done = run("explain", "-", input=json.dumps(report).encode())
    assert done.returncode == 0
    assert lines_with(done, "cosmic_rays") and lines_with(done, "does not know the code")


def test_a_report_reads_the_same_however_it_was_saved(tmp_path):
    text = json.dumps({"source": "storage", "model": "modèle"}, indent=1, ensure_ascii=False)
    windows = text.replace("\n", "\r\n")
    forms = [windows.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")]
    for number, form in enumerate([*forms, codecs.BOM_UTF16_BE + windows.encode("utf-16-be")]):
        (tmp_path / f"{number}.json").write_bytes(form)
    done = run("explain", tmp_path)
    assert (done.returncode, len(lines_with(done, "modèle rank 0"))) == (0, 5)


def test_each_bad_file_is_named_with_its_fault_and_the_good_one_is_still_told(tmp_path):
    faults = {
        b"": "not JSON at line 1",
        b'{"source": "peer",\n': "not JSON at line 2",
        b'{"source": "\xe9"}': "not UTF-8",
        b"[" * 100_000: "nesting too deep",
        b'{"architectures": []}': "no `source`",
        b"[1]": "no `source`",
        b'{"source": "peer", "version": 2}': "version 2, and this rfork reads 1",
        b'{"version": 2, "origin": "peer"}': "no `source`",
        b'{"source": "peer", "seconds": "soon"}': "seconds: Input should be a valid number",
        b" " * (17 << 20): "over 16 MiB",
    }
    for number, content in enumerate(faults):
        (tmp_path / f"{number}.json").write_bytes(content)
    (tmp_path / "good.json").write_bytes(Report(source="peer", model="good").to_json())
    done = run("explain", tmp_path, tmp_path / "absent")
    assert done.returncode == 1
    for number, fault in enumerate(faults.values()):
        assert lines_with(done, f"/{number}.json", fault)
    assert lines_with(done, "absent", "No such file") and "good rank 0" in done.stdout


def test_explain_says_so_when_there_are_no_reports(tmp_path):
    for done in (run("explain"), run("explain", tmp_path)):
        assert done.returncode == 1 and "no reports from" in done.stderr
