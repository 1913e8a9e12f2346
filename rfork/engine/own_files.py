"""The files beside a model's weights, and those that its own code reads, as fields of its identity."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from torch import nn

from rfork.checkpoint.file_digests import digest_of_file, file_digests
from rfork.checkpoint.files import Files
from rfork.checkpoint.locations import HubCommit, Location
from rfork.engine.interface import Configuration
from rfork.errors import ForkError, Reason
from rfork.protocol.configs import SMALL_FILES, config_field
from rfork.protocol.identity import digest_of
from rfork.settings import Settings
from rfork.weights.file_reads import FileReads
from rfork.weights.model_code import module_of, outside_code, outside_code_in, package_of

_MOVE_IT = "Put that file into the model's directory, where it counts, or read it in the model's constructor."


class OwnFiles:
    """`OwnFiles` identifies the files beside one model's weights, and those that the model's own code reads.

    Code from outside the engine is taken to read every file of the model, and is watched.

    Each replica runs the constructor, so whatever that reads can be compared. Only a seed runs `load_weights`,
    so a file that is read there has to be one that the identity covers already.
    """

    def __init__(self, configuration: Configuration, settings: Settings) -> None:
        self.opens_weight_files = False
        """Whether the model is known to open a file of weights itself, which no peer could feed it."""
        self.reads_any_file = False
        """Whether every file in the model's directory counts, because its code may open any."""
        self._configuration = configuration
        self._settings = settings
        self._digests: dict[str, str] = {}
        self._weights: set[str] = set()
        self._packages: set[str] = set()
        self._was_built = False
        self._read_by_constructor, self._read_by_load = FileReads(), FileReads()

    def small_files(self, location: Location) -> str:
        """Return the field for the files of the model's directory, as they are now. It raises CheckpointError."""
        self._digests = file_digests(
            location, self._settings, every_file=self.reads_any_file, weights=self._weights
        )
        return config_field(self._digests)

    @contextmanager
    def watching_constructor(self) -> Iterator[None]:
        """Watch which files the constructor reads.

        Watching slows the build, so only the first is watched, and only if unknown code may run in it.
        """
        is_first, self._was_built = not self._was_built, True
        packages = self._likely_packages() if is_first else set()
        is_watched = packages or (is_first and not self._configuration.knows_its_models())
        with self._read_by_constructor.watching(packages) if is_watched else nullcontext():
            yield

    def identify(self, model: nn.Module, location: Location, weights: Callable[[], Files]) -> dict[str, str]:
        """Return the fields that depend on the model's code. It raises CheckpointError."""
        self._packages = {package_of(module_of(code)) for code in outside_code(model)}
        self.opens_weight_files = self._configuration.reads_own_files(model) or bool(
            self._read_by_constructor.weight_files
        )
        self.reads_any_file = self.opens_weight_files or bool(self._packages)
        self._packages |= set(map(package_of, self._configuration.plugin_modules()))
        traits = {}
        if self.reads_any_file:
            self._weights = set(weights())
            traits[SMALL_FILES] = self.small_files(location)
        if others := self._not_covered(self._read_by_constructor.paths, location, weights):
            traits["files_read"] = digest_of([digest_of_file(path, self._settings) for path in others])
        return traits

    @contextmanager
    def watching_load(self) -> Iterator[None]:
        """Watch a step that a forking replica skips, such as `load_weights`."""
        is_watched = self.reads_any_file or self._packages or not self._configuration.knows_its_models()
        with self._read_by_load.watching(self._packages) if is_watched else nullcontext():
            yield

    def check_needs_no_weight_file(self) -> None:
        """Raise ForkError if the load looked for a file of weights itself. It may have made do without."""
        for name in self._read_by_load.weight_files:
            detail = f"the model's code looks for {name} itself, and this replica has no weight files"
            raise ForkError(Reason.UNSUPPORTED_MODEL, detail).with_remedy(
                "Give it the files, or a live seed."
            )

    def check_nothing_else_was_read(self, location: Location, weights: Callable[[], Files]) -> None:
        """Raise ForkError if the load read a file that could differ on another replica, unnoticed."""
        for path in self._not_covered(self._read_by_load.paths, location, weights):
            detail = f"the model's code read {path} while it loaded, and no replica would know to compare it"
            raise ForkError(Reason.UNSUPPORTED_MODEL, detail).with_remedy(_MOVE_IT)

    def _likely_packages(self) -> set[str]:
        """Those of the plugins, and of outside code in the layers that the model's own modules name."""
        modules = ["transformers_modules"] if self._configuration.runs_remote_code else []
        with suppress(Exception):  # Identifying the model, or its constructor, raises it again.
            modules += self._configuration.plugin_modules()
            bases = self._configuration.model_class().__mro__
            homes = filter(None, (sys.modules.get(base.__module__) for base in bases))
            named = [value for home in homes for value in vars(home).values()]
            layers = [kind for kind in named if isinstance(kind, type) and nn.Module in kind.__mro__]
            modules += map(module_of, outside_code_in([*bases, *layers]))
        return set(map(package_of, modules))

    def _not_covered(self, read: list[Path], location: Location, weights: Callable[[], Files]) -> list[Path]:
        if not read:
            return []
        root = location.snapshot if isinstance(location, HubCommit) else location.locate("")
        parsed = [root / "config.json", *root.glob("*.index.json")]
        loaded = [file.local.path for file in weights().values() if file.local]
        covered = {path.resolve() for path in (*parsed, *loaded, *(root / name for name in self._digests))}
        plugins = [
            Path(directory).resolve()
            for module in self._configuration.plugin_modules()
            for directory in getattr(sys.modules.get(package_of(module)), "__path__", ())
        ]
        return [path for path in read if path not in covered and not any(map(path.is_relative_to, plugins))]
