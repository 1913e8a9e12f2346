"""What must be equal on both sides before weights may be forked."""

import hashlib
import json
from functools import cached_property
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from rfork.errors import Differences, ForkError, Reason
from rfork.settings import Settings

_Text = Annotated[str, Field(max_length=4096)]


class Identity(BaseModel):
    model_config = ConfigDict(frozen=True)

    content: _Text | None
    """What the weight files hold. None on a replica that has none."""
    weights_version: _Text | None = None
    traits: Annotated[dict[_Text, _Text], Field(max_length=128)] = {}
    """Everything else that shapes the tensors: dtype, ranks, kernels and so on."""

    @classmethod
    def of(cls, content: str | None, traits: dict[str, str], settings: Settings) -> Self:
        labels = {
            "model_url": settings.model_url,
            "model_deploy_strategy_name": settings.model_deploy_strategy_name,
        }
        traits = traits | {name: value for name, value in labels.items() if value is not None}
        return cls(content=content, weights_version=settings.weights_version, traits=traits)

    @cached_property
    def key(self) -> str:
        """The name under which seeds are looked up. With a version, a replica without files can work it out."""
        content = self.content if self.weights_version is None else None
        return digest_of([content, self.weights_version, self.traits])

    def differences(self, seed: "Identity") -> Differences:
        ours, theirs = self.as_dict(), seed.as_dict()
        if self.content is None and self.weights_version is not None:
            theirs["content"] = None
        return {
            name: (ours.get(name), theirs.get(name))
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        }

    def check_accepts(self, seed: "Identity") -> None:
        if differences := self.differences(seed):
            described = "; ".join(
                f"{name} is {ours!r} here and {theirs!r} on the seed"
                for name, (ours, theirs) in differences.items()
            )
            raise ForkError(Reason.IDENTITY_MISMATCH, described, differences)

    def as_dict(self) -> dict[str, str | None]:
        return {**self.traits, "content": self.content, "weights_version": self.weights_version}


def digest_of(value: object) -> str:
    """A short, stable digest of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
