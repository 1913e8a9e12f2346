"""Real Triton and FlashInfer, compiling with no GPU, under homes of their own."""
