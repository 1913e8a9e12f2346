"""What a seed of vllm-ascend's RFork answers."""

from typing import Annotated

from pydantic import Field

from rfork.util.parsing import PeerInput

_Count = Annotated[int, Field(ge=0, lt=1 << 60, strict=True)]
_Shape = Annotated[list[_Count], Field(max_length=64)]
TensorEntry = tuple[_Count, _Count, _Count] | tuple[_Count, _Count, _Count, _Shape | None]


class EngineInfo(PeerInput):
    """`EngineInfo` holds the engine's session, and each tensor's address, element count, element size and shape."""

    rfork_transfer_engine_info: tuple[str, dict[str, TensorEntry]]


class ShapeInfo(PeerInput):
    """`ShapeInfo` holds each tensor's shape, for entries that lack it."""

    rfork_transfer_engine_shape_info: dict[str, _Shape] | None
