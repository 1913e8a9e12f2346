"""Checking the installed vLLM against the table in `patches.py`. Importing this file does not import vLLM."""

import importlib
import inspect
import re
from importlib import resources
from typing import TYPE_CHECKING

from rfork.errors import ForkError, Reason
from rfork.util.signatures import find, follow, takes
from rfork.vllm.patches import PATCHES, USES, WORKER, Feature, Patch, Row

if TYPE_CHECKING:
    from torch import nn
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

_RELEASES = (resources.files(__package__) / "releases.txt").read_text()
TESTED_VERSIONS: tuple[str, ...] = tuple(re.findall(r"^vllm==(\d+\.\d+)", _RELEASES, re.MULTILINE))
"""Such as "0.32", oldest first."""
TESTED_RANGE = f"{TESTED_VERSIONS[0]} to {TESTED_VERSIONS[-1]}"
# vLLM's models that open files of weights themselves. A test looks for others in each tested release.
MODELS_THAT_READ_FILES = {  # By module, with the start of the classes' names.
    "jina": "JinaEmbeddingsV5",
    "mimo_audio": "MimoAudioEncoder",
    "qwen3_dflash": "DFlashQwen3ForCausalLM",
}


def vllm_version() -> str:
    """Return the version of the vLLM that is installed."""
    return str(importlib.import_module("vllm.version").__version__)


def is_tested_release() -> bool:
    """Return whether this is exactly a release that the tests run on, and not a nightly or a patch release."""
    return f"vllm=={vllm_version().partition('+')[0]} " in _RELEASES


def unsupported(feature: Feature, worker_class: type | None = None) -> ForkError | None:
    """Return why this vLLM cannot have the feature, if it cannot. A worker's rows count only if its class is given."""
    rows = (row for row in (*PATCHES, *USES) if row.feature is feature)
    found = dict.fromkeys(filter(None, (difference(row, worker_class) for row in rows)))
    if not found:
        return None
    first, *others = found
    more = f", and differs in {len(others)} more ways" if others else ""
    return ForkError(
        Reason.UNSUPPORTED_VLLM, f"vLLM {vllm_version()} {first}{more}; tested are {TESTED_RANGE}"
    )


def difference(row: Row, worker_class: type | None = None) -> str | None:
    """Return how this vLLM differs from the row, if it does, as a phrase such as `lacks vllm.config.Name`."""
    module, _, path = row.target.partition(":")
    if module == WORKER and (worker_class is None or row.takes is None):
        return None
    if row.only_with and find(module, row.only_with) is None:
        return None
    name = f"{path} in {worker_class.__name__}" if worker_class and module == WORKER else f"{module}.{path}"
    try:
        found = follow(worker_class if module == WORKER else importlib.import_module(module), path)
    except Exception as error:  # noqa: BLE001 - importing a module runs its code
        return f"breaks {module} ({error})" if module.startswith("rfork.") else f"lacks {name} ({error})"
    if module.startswith("rfork.") and inspect.isabstract(found):
        return f"expects {path} to have {', '.join(sorted(found.__abstractmethods__))}"
    if row.takes is not None and not takes(found, row.takes, is_exact=isinstance(row, Patch)):
        return f"has changed the parameters of {name}, which were ({row.takes})"
    return None


def bind_loader(model: "nn.Module", loader: "BaseModelLoader") -> None:
    """Bind a loader to a model. Since 0.35, vLLM calls the hooks of that loader."""
    if bind := find("vllm.model_executor.model_loader.base_loader", "bind_model_loader"):
        bind(model, loader)
