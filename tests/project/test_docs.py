"""The manual against the code, and against itself."""

import re

import pytest

import rfork
from rfork import Settings
from testbed import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_leads_to_every_guide_and_reference_page():
    listed = {ROOT / path for path in re.findall(r"\]\((docs/.*?\.md)", (ROOT / "README.md").read_text())}
    assert {*ROOT.glob("docs/guides/*.md"), *ROOT.glob("docs/reference/*.md")} <= listed


def test_the_python_apis_page_is_made_from_every_public_function():
    shown = re.findall(r"^::: \S+\.(\w+)", (ROOT / "docs/reference/python-api.md").read_text(), re.MULTILINE)
    assert set(rfork.__all__) - set(shown) == {
        "Reason",
        "Report",
        "Settings",
    }  # Each of those has its own page.


def test_every_setting_is_described():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/reference/settings.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == set(Settings.model_fields)
