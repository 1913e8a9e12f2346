# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t REGISTRY/rfork:0.1.0 .
ARG BASE=vllm/vllm-openai:v0.35.0
FROM ${BASE}

# Mooncake's libraries. For RDMA, add ibverbs-providers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 libnuma1 libcurl4 \
    && rm -rf /var/lib/apt/lists/*

# stream needs no engine. Add mooncake, mooncake-cuda13, nixl or nixl-cuda12 unless the base has one.
ARG EXTRAS=redis,hub
COPY pyproject.toml README.md /tmp/source/
COPY rfork /tmp/source/rfork
COPY seed_server /tmp/source/seed_server
RUN python3 -m pip install --no-cache-dir "/tmp/source[${EXTRAS}]" && rm -rf /tmp/source
