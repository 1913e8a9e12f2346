"""The client of a planner, which may be rfork-planner or that of vllm-ascend."""
