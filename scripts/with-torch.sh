#!/usr/bin/env bash
# with-torch.sh PYTHON ARGUMENT...: runs a Python that has torch. The small packages that it lacks go into .venv-gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
export PYTHONPATH=$PWD/.venv-gpu${PYTHONPATH:+:$PYTHONPATH}

missing=$(
    "$python" - <<'PYTHON'
import importlib.metadata, importlib.util, re, sys

if sys.version_info < (3, 11) or not importlib.util.find_spec("torch"):
    sys.exit(f"{sys.executable} is older than 3.11 or has no torch: give make another with PYTHON=...")
import tomllib

with open("pyproject.toml", "rb") as file:
    needed = [*tomllib.load(file)["project"]["dependencies"], "pytest", "pytest-timeout"]
for requirement in needed:
    if not any(importlib.metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0])):
        print(requirement)
PYTHON
)
# shellcheck disable=SC2086 # One requirement a word.
[ -z "$missing" ] || "$python" -m pip install --quiet --target .venv-gpu $missing
exec "$@"
