import re

from rfork import Reason, Report
from testbed import ROOT


def first_column(page, heading):
    section = (ROOT / "docs/reference" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_the_manual_has_every_reason_code():
    assert first_column("troubleshooting.md", "Reason codes") == {reason.value for reason in Reason}


def test_the_manual_has_every_field_of_a_report():
    assert first_column("report.md", "The report") == set(Report.model_fields)
