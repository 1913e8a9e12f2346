name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # torch, five vLLM wheels and SGLang do not fit beside the runner's toolchains.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # As root, because some tests make network namespaces. The runner has conda.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
