"""The messages that seeds, replicas and planners exchange."""
