"""Every command of the guides, with a tiny model on a hub of the test's own, and rfork installed as users do."""

import sys

import pytest

from testbed.guides import GUIDES, NEEDS_HARDWARE, Shell, blocks_of, steps_of
from testbed.hub import MODEL, running_hub
from testbed.kubernetes.tools import MARKS
from testbed.real_vllm.installs import git_url_of, install, wheel_of

CASES = [
    pytest.param("one-host", wheel_of, True, id="one-host, from a wheel"),
    pytest.param("warm-cluster", git_url_of, True, id="warm-cluster, from a git URL"),
    pytest.param("rollout", None, False, id="rollout"),
    pytest.param("sleeping-pool", None, False, id="sleeping-pool"),
    pytest.param("sglang-replicas", None, False, id="sglang-replicas"),
    pytest.param("gpu-cluster", None, False, id="gpu-cluster", marks=MARKS),
]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("guide", "package", "compiles"), CASES)
def test_the_commands_work_and_say_what_is_shown(guide, package, compiles, checkpoint, tmp_path):
    python = install(package, tmp_path / "environment") if package else sys.executable
    steps = steps_of(GUIDES / f"{guide}.md")
    with running_hub(checkpoint("llama")) as hub:
        env = hub.env(tmp_path)
        with Shell(steps, python=python, model=MODEL, compiles=compiles, env=env) as shell:
            try:
                results = shell.results(1000)
            finally:
                print(shell.output, shell.logs())
    assert results
    for step, output, status in results:
        assert status == 0, step.command
        assert [point for point in step.points if point not in output] == [], step.command
    if package:
        assert "caches source=peer" in shell.output


def test_every_guide_is_run_or_says_that_it_needs_hardware():
    assert sorted(page.stem for page in GUIDES.glob("*.md")) == sorted(case.values[0] for case in CASES)
    for page in GUIDES.glob("*.md"):
        for language, text in blocks_of(page):
            assert language == "console" or text.startswith(NEEDS_HARDWARE), f"{page.name}: {text}"
