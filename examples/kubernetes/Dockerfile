# From the repository's root: docker build -f examples/kubernetes/Dockerfile -t REGISTRY/rfork:$(make -s version) .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

# Without ibverbs-providers, an engine finds no RDMA device. The rest are Mooncake's libraries.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 libnuma1 libcurl4 \
    && rm -rf /var/lib/apt/lists/*

# The base has Mooncake and NIXL. Name one of rfork's extras only for another build, such as mooncake-efa.
ARG ENGINE=
# Add gcs or azure for a model in that object store.
ARG EXTRAS=redis,hub,s3
COPY pyproject.toml README.md /tmp/source/
COPY rfork /tmp/source/rfork
COPY seed_server /tmp/source/seed_server
# All of Mooncake's wheels hold the same files, so the base's has to go first. pip would downgrade the base's NCCL.
RUN case "$ENGINE" in mooncake*) \
        uv pip list --system --format=freeze | grep -o '^mooncake[^=]*' | xargs -r uv pip uninstall --system;; \
    esac \
    && uv pip install --system --no-cache "/tmp/source[${EXTRAS}${ENGINE:+,$ENGINE}]" \
    && rm -rf /tmp/source

# Without bytecode, each of a pod's processes takes three times as long to import vLLM. Some files never compile.
RUN python3 -W ignore -m compileall -qq -j 0 $(python3 -c 'import site; print(*site.getsitepackages())') || true
