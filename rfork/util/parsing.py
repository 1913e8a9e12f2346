"""Reading a peer's JSON in bounded memory, however it is malformed."""

from typing import Any, TypeVar

from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, from_json

# A few bytes of JSON can take a hundred once parsed. No valid manifest of 64 MiB has as many of these.
_LIMITS = {b"{": ("objects", 1 << 20), b"[": ("arrays", 1 << 21), b",": ("values", 6 << 20)}

_Model = TypeVar("_Model", bound=BaseModel)


def _fail_fast(schema: Any) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        _fail_fast(part)


class FailsFast:
    """This base class makes pydantic stop at the first bad item of a list or a dict, and not keep an error for each."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        _fail_fast(handler.resolve_ref_schema(schema := handler(source)))
        return schema


class PeerInput(FailsFast, BaseModel):
    """`PeerInput` is the base of all that is parsed from a peer's JSON."""


def parse_json(model: type[_Model], body: bytes) -> _Model:
    """Parse a peer's JSON as `model`, in bounded memory.

    It raises ValidationError. `model_validate_json` would first build a tree of 500 bytes an object.
    """
    try:
        for mark, (name, limit) in _LIMITS.items():
            if len(body) > limit and body.count(mark) > limit:
                raise ValueError(f"it has more than {limit:,} {name}")
        parsed = from_json(body)
    except ValueError as error:
        raise ValidationError.from_exception_data(
            model.__name__, [{"type": "json_invalid", "input": None, "ctx": {"error": str(error)}}]
        ) from None
    return model.model_validate(parsed)
