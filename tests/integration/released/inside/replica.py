"""A user of the Python API."""

import hashlib
import sys
from contextlib import ExitStack

import torch
from torch import nn

import rfork

_seeds = ExitStack()


def _build(seed):
    """Several chunks, with a tie, a transposed view, buffers and a float."""
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Embedding(4096, 768), nn.BatchNorm1d(768), nn.Linear(768, 4096))
    module[2].weight = module[0].weight
    module.register_buffer("turned", torch.randn(5, 7, dtype=torch.bfloat16).t())
    module.scale = torch.rand(()).item()
    return module


def _digest(module):
    digest = hashlib.sha256(repr(module.scale).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def _from_storage(module):
    stored = _build(0)
    module.load_state_dict(stored.state_dict())
    module.scale = stored.scale


def load(name="model", **settings):
    """The seed stays open until `close`."""
    module = _build(1)
    seed = _seeds.enter_context(rfork.load(module, name, _from_storage, **settings))
    report = seed.report.model_dump(mode="json")
    return {"url": seed.url, "key": seed.key, "report": report, "digest": _digest(module)}


def fork(name="model", **settings):
    module = _build(2)
    try:
        report = rfork.fork(module, name, **settings)
    except rfork.ForkError as error:
        return {"reason": error.reason}
    return {"report": report.model_dump(mode="json"), "digest": _digest(module)}


def close():
    _seeds.close()


def stored_bytes(name):
    return _build(0).state_dict()[name].numpy().tobytes().hex()


def open_report(text):
    return rfork.Report.model_validate_json(text).model_dump(mode="json")


def imported_files():
    ours = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in ("rfork", "seed_server")]
    return [module.__file__ for module in ours if getattr(module, "__file__", None)]
