# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t REGISTRY/rfork:0.1.0 .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

# For RDMA: mooncake-cuda13 or nixl, or with a CUDA 12 base, mooncake or nixl-cuda12. stream needs none.
ARG ENGINE=
# Mooncake's libraries. Without ibverbs-providers, an engine finds no RDMA device.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 libnuma1 libcurl4 ${ENGINE:+ibverbs-providers} \
    && rm -rf /var/lib/apt/lists/*

# Add gcs or azure for a model in that object store.
ARG EXTRAS=redis,hub,s3
COPY pyproject.toml README.md /tmp/source/
COPY rfork /tmp/source/rfork
COPY seed_server /tmp/source/seed_server
RUN python3 -m pip install --no-cache-dir "/tmp/source[${EXTRAS}${ENGINE:+,$ENGINE}]" && rm -rf /tmp/source

# Without bytecode, each of a pod's processes takes three times as long to import vLLM. Some files never compile.
RUN python3 -W ignore -m compileall -qq -j 0 $(python3 -c 'import site; print(*site.getsitepackages())') || true
