"""The programs that scripts/kubernetes-tools.sh installs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.prefix, "kubernetes/bin")
MARKS = [
    pytest.mark.full,
    pytest.mark.skipif(
        not (BIN / "promtool").exists(), reason="run `make setup-kubernetes`, which needs micromamba or conda"
    ),
]


class Refused(Exception):
    """A program failed. The message is what it printed."""


def run(*command, stdin=None, kubeconfig=os.devnull):
    """Its output. It never sees the user's own cluster."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HELM_", "KUBE"))}
    env |= {"PATH": f"{BIN}:{env['PATH']}", "KUBECONFIG": str(kubeconfig)}
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env, timeout=120)
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout
