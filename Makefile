# Every target but test-gpu and bench-gpu sets up what it needs, which takes a moment when nothing has changed.
BIN := .venv/bin
# Those two run wherever there is torch and a card, so they never build .venv.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
# Most tests wait on other processes, so even two cores run several files at a time.
JOBS ?= 3
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadfile
VERSION = $(shell grep -oP '^version = "\K[^"]+' pyproject.toml)
NEWEST_VLLM = $(shell grep -oP '^vllm==\K\d+\.\d+' rfork/vllm/releases.txt | tail -1)

.PHONY: setup setup-official-vllm setup-sglang test test-full test-quick test-newest-torch test-gpu bench-gpu lint demo
.PHONY: setup-kubernetes setup-docs test-chart test-newest-vllm kustomize docs version
.PHONY: bench bench-swarm bench-planner bench-seed bench-shared bench-sglang bench-updates sweep-updates chaos soak
# Side by side, the benchmarks would measure each other.
.NOTPARALLEL:

setup:
	@scripts/setup.sh

setup-official-vllm:
	@scripts/setup.sh --official-vllm

setup-sglang:
	@scripts/setup.sh --sglang

setup-docs:
	@scripts/setup.sh --docs

setup-kubernetes: setup
	@scripts/kubernetes-tools.sh

test: setup-official-vllm
	$(PYTEST) -m "not full"

test-full: setup-official-vllm setup-sglang setup-kubernetes
	$(PYTEST) -m full

test-quick: setup
	$(PYTEST) -m "not vllm and not slow and not full"

# The newest vLLM pins a torch whose CUDA build takes 5 GB, so CI leaves this out.
test-newest-torch: setup-official-vllm
	scripts/newest-torch.sh $(PYTEST) tests/unit/weights tests/integration/kernels/test_inductor.py \
		tests/vllm/test_releases.py tests/vllm/cuda/test_forks.py -k "not vllm or $(NEWEST_VLLM)"

test-newest-vllm: setup
	scripts/newest-vllm.sh

test-chart: setup-official-vllm setup-kubernetes
	$(BIN)/python -m pytest tests/project/kubernetes

test-gpu:
	scripts/with-torch.sh $(PYTHON) -m pytest tests/gpu -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup-docs
	.venv/docs/bin/mkdocs build --strict

version:
	@echo $(VERSION)

# Writes the files that follow from the chart, and from the version in pyproject.toml.
kustomize: setup-kubernetes
	sed -i -E 's/^(version|appVersion): .*/\1: "$(VERSION)"/' charts/rfork/Chart.yaml
	sed -i -E 's/newTag: .*/newTag: $(VERSION)/' examples/kubernetes/kustomization.yaml
	PATH="$(CURDIR)/.venv/kubernetes/bin:$$PATH" examples/kubernetes/render.sh

demo: setup
	$(BIN)/python examples/demo.py

bench: setup
	$(BIN)/python -m benchmarks.first_token
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python -m benchmarks.vllm_load
	$(BIN)/python -m benchmarks.digests
	$(BIN)/python -m benchmarks.busy_seed
	$(BIN)/python -m benchmarks.fetch_model
	$(BIN)/python -m benchmarks.recognition

bench-gpu:
	scripts/with-torch.sh $(PYTHON) -m benchmarks.gpu
	scripts/with-torch.sh $(PYTHON) -m benchmarks.busy_seed
	scripts/with-torch.sh $(PYTHON) -m benchmarks.digests

bench-swarm: setup
	$(BIN)/python -m benchmarks.swarm
	$(BIN)/python -m benchmarks.seed_latency

bench-planner: setup
	$(BIN)/python -m benchmarks.planner

bench-seed: setup
	$(BIN)/python -m benchmarks.warm_seed

bench-shared: setup
	$(BIN)/python -m benchmarks.shared
	$(BIN)/python -m benchmarks.storage

bench-sglang: setup-sglang
	$(BIN)/python -m benchmarks.sglang_load

bench-updates: setup
	$(BIN)/python -m benchmarks.updates

sweep-updates: setup
	$(BIN)/python -m benchmarks.families

chaos: setup
	$(BIN)/python -m benchmarks.chaos

soak: setup
	$(BIN)/python -m benchmarks.soak
