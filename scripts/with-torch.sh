#!/usr/bin/env bash
# Runs the CUDA tests with a Python that has torch. The small packages that it lacks go into .venv-gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
export PYTHONPATH=$PWD/.venv-gpu${PYTHONPATH:+:$PYTHONPATH}

lacks() { ! "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$1'))"; }

if lacks torch; then
    echo "$python has no torch: run \`make setup\`, or \`make test-gpu PYTHON=...\` with one that has." >&2
    exit 1
fi
missing=()
for module in fastapi numpy prometheus_client psutil pydantic pytest pytest_timeout requests starlette urllib3 uvicorn xxhash; do
    if lacks "$module"; then missing+=("$module"); fi
done
((${#missing[@]} == 0)) || "$python" -m pip install --quiet --target .venv-gpu "${missing[@]}"
exec "$python" -m pytest tests/gpu -rs
