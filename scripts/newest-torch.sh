#!/usr/bin/env bash
# Runs a command with the release of torch that the newest tested vLLM installs, in place of the one in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

newest=$(printf '%s\n' .venv/official-vllm/*/ | sort -V | tail -1)
release=$(grep -hoP '^Requires-Dist: torch==\K\d+\.\d+' "$newest"vllm-*.dist-info/METADATA | head -1)
site=$PWD/.venv/torch-$release
if [[ ! -d $site ]]; then
    .venv/bin/python -m pip install --quiet --upgrade --target "$site.partial" "torch==$release.*"
    mv "$site.partial" "$site"
fi
PYTHONPATH=$site exec "$@"
