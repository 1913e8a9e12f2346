"""A checkpoint in S3, Google Cloud Storage or Azure, pinned to the versions that its objects had when it was listed."""

from rfork.checkpoint.content import Content, Selection
from rfork.checkpoint.object_stores import ObjectFolder
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import INDEX, alike_formats, complete_shards
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.settings import Settings


class BucketModel(Checkpoint):
    """A MODEL that is a URI. Its files are those that vLLM reads of a bucket."""

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name)
        self.location = folder = ObjectFolder(name, settings.stall_timeout)
        if not (weights := folder.weight_files()):
            raise CheckpointError(f"{name} has no *.safetensors: name the folder that holds the weights")
        complete_shards(name, set(weights), INDEX if INDEX in folder.names() else None, folder.locate)
        files = folder.describe(weights)
        self.nbytes = sum(file.size or 0 for file in files.values())
        selection = Selection(alike_formats(settings.storage_format, folder.names()), files)
        self.content = Content(lambda: selection, settings)
