"""`rfork-planner`: tells replicas where the seeds are, and elects one to read storage."""
