name: Newest vLLM

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-vllm:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # torch, five vLLM wheels and SGLang do not fit beside the runner's toolchains.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: sudo --preserve-env env "PATH=$PATH" make test-newest-vllm
