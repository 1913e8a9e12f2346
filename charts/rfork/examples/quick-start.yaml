# What shortens a start beyond rfork's own work: see "What is left of a start" in docs/reference/caches.md.
env:
  VLLM_ENABLE_STARTUP_PLAN: "1" # A peer's plan spares the memory profiling.
replicas:
  args: [--max-cudagraph-capture-size=128] # Each replica captures its own CUDA graphs. Larger batches run without.
