"""A checkpoint in a folder."""

from pathlib import Path

from rfork.checkpoint.content import Content, Selection
from rfork.checkpoint.locations import LocalFolder
from rfork.checkpoint.safetensors_file import CheckpointError
from rfork.checkpoint.selection import alike_formats, choose_files, has_weights
from rfork.checkpoint.side_files import config_traits
from rfork.checkpoint.stamps import unreadable_named
from rfork.checkpoint.stored.checkpoint import Checkpoint
from rfork.checkpoint.stored.shards import list_local_tensors
from rfork.settings import Settings


class Folder(Checkpoint):
    """A MODEL that is a folder. With a `weights_version` it may lack the weights, which a peer then supplies."""

    def __init__(self, name: str, path: Path, settings: Settings) -> None:
        super().__init__(name)
        self.location = LocalFolder(path)
        self._path = path
        self._format = settings.storage_format
        with unreadable_named(path):
            try:
                self.tensors = list_local_tensors([path / file for file in self._choose()])
                self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
            except CheckpointError as error:
                if settings.weights_version is None or not config_traits(self.location) or has_weights(path):
                    raise
                self.unreadable = str(error)
        self.content = Content(self._select, settings)

    def _choose(self) -> list[str]:
        # A directory that is named like a weight file is chosen, as by vLLM, and then refused.
        names = {*self.location.names(), *(child.name for child in self._path.iterdir())}
        return choose_files(self.name, names, self._format, self.location.locate)

    def _select(self) -> Selection:
        if self.unreadable:
            return Selection(alike_formats(self._format, None))
        with unreadable_named(self.name):
            formats = alike_formats(self._format, self.location.names())
            return Selection(formats, self.location.describe(self._choose()))
