"""What every inference engine needs of rfork. Nothing here imports vLLM or any other engine.

An engine's plugin does two things. It gives each worker a `WorkerAgent`, from `agent.py`, and tells that of the
worker's events. And its loader implements `interface.py` for each model, and calls `model_load.load_model`.
"""
