"""A checkpoint in a folder."""

from pathlib import Path

from rfork.settings import Settings
from rfork.weights.content import folder_content, weight_files
from rfork.weights.safetensors_file import CheckpointError, is_lfs_pointer
from seed_server.seed.checkpoint import Checkpoint, unreadable_named
from seed_server.seed.shards import StoredTensor, choose_files, list_tensors


class Folder(Checkpoint):
    def __init__(self, name: str, path: Path, settings: Settings) -> None:
        super().__init__(name)
        self._path = path
        with unreadable_named(path):
            self._stamps = self._take_stamps()
            if (config := path / "config.json").is_file():
                self.config_json = config.read_bytes()
            try:
                names = [child.name for child in path.iterdir()]
                self.family, chosen = choose_files(name, names, settings.storage_format, path.joinpath)
                self.tensors = list_tensors([path / file for file in chosen])
                self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
            except CheckpointError as error:
                if settings.weights_version is None or self.config_json is None or self._has_weights():
                    raise
                self.unreadable = str(error)

    def content(self) -> str | None:
        content = folder_content(self._path)
        self.check_unchanged()
        return content

    def fetch(self) -> list[StoredTensor]:
        if self.tensors is None:
            raise CheckpointError(self.unreadable)
        self.check_unchanged()
        return self.tensors

    def check_unchanged(self) -> None:
        with unreadable_named(self._path):
            stamps = self._take_stamps()
        if changed := sorted(path for path, _ in stamps ^ self._stamps):
            raise CheckpointError(
                f"{changed[0]} changed while it was being loaded: start again once nothing writes to it"
            )

    def _has_weights(self) -> bool:
        for path in weight_files(self._path):
            with path.open("rb") as file:
                if not is_lfs_pointer(file):
                    return True
        return False

    def _take_stamps(self) -> set[tuple[Path, tuple[int, ...]]]:
        paths = [
            *weight_files(self._path),
            *self._path.glob("*.index.json"),
            *self._path.glob("config.json"),
        ]
        # The change time too, as copying tools put the modification time back.
        stats = ((path, path.stat()) for path in paths)
        return {(path, (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)) for path, s in stats}
