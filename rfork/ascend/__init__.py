"""Working beside vllm-ascend's RFork: its planner, the routes of its seeds, and reading from one of those."""
