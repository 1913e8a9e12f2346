"""What a release is made from: one version, and workflows that pass `actionlint`."""

import re

import yaml

from testbed import ROOT, VERSION
from testbed.kubernetes.tools import MARKS, run

pytestmark = MARKS


def test_the_chart_and_the_changelog_have_the_version_of_the_package():
    chart = yaml.safe_load((ROOT / "charts/rfork/Chart.yaml").read_text())
    [image] = yaml.safe_load((ROOT / "examples/kubernetes/kustomization.yaml").read_text())["images"]
    assert {chart["version"], chart["appVersion"], image["newTag"]} == {VERSION}, "run `make kustomize`"
    assert re.search(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == VERSION


def test_the_workflows_pass_actionlint():
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    assert run("actionlint", *workflows) == ""
