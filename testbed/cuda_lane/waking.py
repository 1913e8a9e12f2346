"""A sleep and a wake of a lane's model, through the agent that has loaded it."""

from types import SimpleNamespace

import torch


class _Worker(SimpleNamespace):
    """The part of vLLM's worker that waking uses."""

    def reload_weights(self, weights_iterator):
        from vllm.model_executor.model_loader.reload import inplace

        inplace.reload_weights(self.vllm_config, self.get_model(), weights_iterator, None, True)


def _tensors(model):
    from rfork.weights.layouts.state import walk_model

    return {path: tensor for path, tensor in walk_model(model).tensors.items() if not tensor.is_meta}


def sleep_and_wake(engine):
    """Every tensor is overwritten in between, as 0.32 discards them all. Gives the paths of those that have moved."""
    from rfork.vllm import agents
    from rfork.vllm.reloader import VllmReloader

    VllmReloader._is_captured = lambda *_: True  # The lane's memory counts as a GPU's.
    model = engine.get_model()
    worker = _Worker(vllm_config=engine.vllm_config, get_model=engine.get_model)
    worker.get_draft_model = worker.synchronize_device = lambda: None
    agent = agents.of(model)
    agent.restore_with(VllmReloader(worker, agent.node.settings))
    before = {path: tensor.data_ptr() for path, tensor in _tensors(model).items()}
    agent.before_sleep(2)
    with torch.inference_mode():
        for tensor in _tensors(model).values():
            tensor.untyped_storage().fill_(0x55)
    agent.after_waking(None)
    return [
        path for path, tensor in _tensors(model).items() if before.get(path) not in (None, tensor.data_ptr())
    ]
