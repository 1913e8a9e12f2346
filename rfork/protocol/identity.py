"""What must be equal on both sides before weights may be forked."""

import hashlib
import json
from functools import cached_property
from itertools import islice
from typing import Annotated, Self

from pydantic import ConfigDict, Field

from rfork.errors import Differences, ForkError, Reason
from rfork.protocol.configs import SMALL_FILES, by_key
from rfork.settings import Settings
from rfork.util.parsing import PeerInput

_Text = Annotated[str, Field(max_length=4096)]
_Name = Annotated[str, Field(max_length=64)]
_MAX_NAMES = 8
_MAX_FIELDS_NAMED = 32
_VERSION_DIGITS = 12
_UPGRADE = "None needed during an upgrade of rfork: the first new replica is a seed for the rest."

COMMIT_NAME = "commit:"
"""Begins the name of the weights that default settings pick at a commit of the Hub."""

CONTENT_RULE = {"content_rule": "3"}
"""A trait that rises whenever the identities of an earlier release turn out to cover too little."""


class ContentNames(PeerInput):
    """`ContentNames` holds the names of one checkpoint's files. Sides that know different ones may still share one."""

    model_config = ConfigDict(frozen=True)

    origins: Annotated[tuple[_Name, ...], Field(max_length=_MAX_NAMES)] = ()
    """Exact names that come from storage: a commit of the Hub, ETags, or file stamps."""
    sha256: _Name | None = None
    """The exact name that all copies share."""
    sampled: _Name | None = None
    """From samples of every tensor. Only `content_check=sampled` accepts it."""
    outline: _Name | None = None
    """From the files' names and sizes."""
    samples: _Name | None = None
    """From a few windows of each file."""
    hashing: bool = False
    """More names are being worked out."""
    formats: Annotated[tuple[_Name, ...], Field(max_length=_MAX_NAMES)] = ()
    """The values of `storage_format` that pick this family of files, for a replica that has none."""

    @property
    def commit(self) -> str | None:
        """Return the Hub's commit, if these are its usual weights."""
        commits = (name.removeprefix(COMMIT_NAME) for name in self.origins if name.startswith(COMMIT_NAME))
        return next(commits, None)

    def proves_different(self, other: "ContentNames") -> bool:
        """Return whether the two cannot be the same bytes."""
        pairs = (self.sha256, other.sha256), (self.outline, other.outline), (self.samples, other.samples)
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def proves_equal(self, other: "ContentNames") -> bool:
        """Return whether the two share an exact name."""
        shared = {*self.origins, self.sha256} & {*other.origins, other.sha256} - {None}
        return bool(shared) and not self.proves_different(other)

    def joined(self, other: "ContentNames") -> "ContentNames":
        """Return these names with those that another side has for the same bytes."""
        return ContentNames(
            origins=tuple(dict.fromkeys(self.origins + other.origins))[:_MAX_NAMES],
            sha256=self.sha256 or other.sha256,
            sampled=self.sampled or other.sampled,
            outline=self.outline or other.outline,
            samples=self.samples or other.samples,
            formats=tuple(dict.fromkeys(self.formats + other.formats))[:_MAX_NAMES],
        )

    def for_look_ups(self) -> list[str]:
        """Return the names that a planner files them under, narrowest first. The last two lead to seeds worth
        a hash.
        """
        return list(filter(None, (*self.origins, self.sha256, self.sampled, self.samples, self.outline)))


class Identity(PeerInput):
    """An identity says what a payload is: its content, a version label, and all else that shapes its bytes."""

    model_config = ConfigDict(frozen=True)

    content: _Text | None
    """One name of what the weight files hold. None on a replica that has none."""
    weights_version: _Text | None = None
    traits: Annotated[dict[_Text, _Text], Field(max_length=128)] = {}
    """Everything else that shapes the tensors: dtype, ranks, kernels and so on."""

    @classmethod
    def of(cls, content: str | None, traits: dict[str, str], settings: Settings) -> Self:
        """Make an identity, with the version and the labels that the settings add."""
        labels = {
            "model_url": settings.model_url,
            "model_deploy_strategy_name": settings.model_deploy_strategy_name,
        }
        traits = traits | {name: value for name, value in labels.items() if value is not None}
        return cls(content=content, weights_version=settings.weights_version, traits=traits)

    @cached_property
    def key(self) -> str:
        """Return the name under which seeds are looked up. With a version, a replica without files can work it out."""
        content = self.content if self.weights_version is None else None
        # Such a replica may lack some of the small files too.
        traits = {name: value for name, value in self.traits.items() if name != SMALL_FILES}
        return digest_of([content, self.weights_version, traits])

    def model_version(self, names: ContentNames) -> str:
        """Return what tells versions of one model apart, for people: the label, else the commit, else a digest."""
        if self.weights_version or names.commit:
            return self.weights_version or str(names.commit)[:_VERSION_DIGITS]
        digest = (names.sha256 or self.content or "").partition(":")[2]
        return digest and f"files-{digest[: _VERSION_DIGITS // 2]}"

    def named(self, content: str | None) -> "Identity":
        """Return the same identity under another name of its content."""
        return Identity(content=content, weights_version=self.weights_version, traits=self.traits)

    def differences(self, seed: "Identity") -> Differences:
        """Return the fields that rule a seed out, each with both values."""
        ours, theirs = self.as_dict(), seed.as_dict()
        if self.content is None and self.weights_version is not None:
            theirs["content"] = None
        return {
            name: (ours.get(name), theirs.get(name))
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        }

    def check_accepts(self, seed: "Identity") -> None:
        """Raise ForkError, naming the fields, unless the seed's matches."""
        if differences := self.differences(seed):
            raise mismatch(differences)

    def as_dict(self) -> dict[str, str | None]:
        """Return every field, as a report lists them."""
        return {**self.traits, "content": self.content, "weights_version": self.weights_version}


def mismatch(differences: Differences) -> ForkError:
    """Return the error that names each field and both its values."""
    ours, theirs = differences.get("content_rule", (None, None))
    # The Python API's identities have no rule in any release.
    is_older = (theirs or "") < (ours or "") and differences.get("layout", (None, None))[1] != "module"
    differences = dict(islice(by_key(differences).items(), _MAX_FIELDS_NAMED))
    described = [
        f"{name} is {ours!r} here and {theirs!r} on the seed" for name, (ours, theirs) in differences.items()
    ]
    if is_older:
        described.insert(0, "the seed runs an older rfork release, which identifies weights less exactly")
        return ForkError(Reason.IDENTITY_MISMATCH, "; ".join(described), differences).with_remedy(_UPGRADE)
    return ForkError(Reason.IDENTITY_MISMATCH, "; ".join(described), differences)


def digest_of(value: object) -> str:
    """Return a short, stable digest of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
