#!/usr/bin/env bash
# Runs the tests that load through vLLM's official wheel on the newest release, unless that is a tested one.
# It leaves the release's line in rfork/vllm/releases.txt, to be committed if they pass.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/pip download --quiet --no-deps --only-binary :all: --dest "$scratch" vllm
wheel=$(echo "$scratch"/vllm-*.whl)
version=$(basename "$wheel" | cut -d- -f2)
if grep -q "^vllm==$version " rfork/vllm/releases.txt; then
    echo "vLLM $version is the newest release, and is tested already."
    exit
fi

series=$(cut -d. -f1,2 <<<"$version")
sed -i "/^vllm==$series\./d" rfork/vllm/releases.txt
echo "vllm==$version --hash=sha256:$(sha256sum "$wheel" | cut -d' ' -f1)" >>rfork/vllm/releases.txt
make setup-official-vllm
.venv/bin/python -m pytest -n 3 --dist loadfile tests/vllm/test_releases.py tests/vllm/cuda -k "$series"
