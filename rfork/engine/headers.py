"""What an engine learns from a checkpoint's headers, such as whether it stores a tied head.

A replica with no weight files would build another model than storage does, so it borrows this from a seed.
"""

from rfork.engine.built_model import BuiltModel
from rfork.errors import ForkError
from rfork.loading.search import Search
from rfork.protocol.identity import COMMIT_NAME
from rfork.swarm.finder import Candidate
from rfork.weights.manifest import TensorManifest

_FLOATS = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
_SAME_CHECKPOINT = {
    "content",
    "weights_version",
    "model_config",
    "role",
    "model_url",
    "storage_format",
    "content_rule",
}


def learn_from_seeds(built: BuiltModel, search: Search[TensorManifest]) -> bool:
    """Build the model anew if a seed's headers show that it must differ. Gives whether it had to."""
    asks = built.inputs.has_no_files and built.inputs.content is not None
    dtypes = max(built.ranks.gather("headers", _borrow_dtypes(search) if asks else {}), key=len)
    if not (dtypes and built.configuration.depends_on_dtypes(dtypes)):
        return False
    built.discard()
    built.configuration.apply_dtypes(dtypes)
    built.borrow_headers(dtypes)
    built.build()
    return True


def checkpoint_dtypes(built: BuiltModel) -> dict[str, str]:
    """What a seed passes on of the headers. Only a `weights_version` or a commit lets a replica lack the files."""
    origins = built.inputs.content.names.origins if built.inputs.content else ()
    if built.settings.weights_version is None and not any(name.startswith(COMMIT_NAME) for name in origins):
        return {}
    return built.borrowed_dtypes or built.configuration.stored_dtypes()


def _borrow_dtypes(search: Search[TensorManifest]) -> dict[str, str]:
    """From any seed of the same checkpoint that the search came across."""
    differences, identity, checkpoint = (
        search.finder.differences,
        search.request.identity,
        search.request.checkpoint,
    )
    for url, status in search.survey.statuses.items():
        for offer in status.offers:
            is_checkpoint = checkpoint is not None and not differences(checkpoint, offer)
            if not is_checkpoint and differences(identity, offer).keys() & _SAME_CHECKPOINT:
                continue
            try:
                manifest = search.finder.manifest_of(Candidate(url, offer), offer.identity, TensorManifest)
            except ForkError as error:
                search.finder.give_up_on(url, offer.generation, error, 0)
                continue
            if is_checkpoint:
                return {view.name: _FLOATS.get(view.dtype, "U8") for view in manifest.views}
            return manifest.checkpoint_dtypes
    return {}
