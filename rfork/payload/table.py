"""The long lists of a manifest, held as columns, so that a model with many tensors does not cost an object for each."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar, overload

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from rfork.util.parsing import fail_fast

Row = TypeVar("Row")


class Table(Sequence[Row]):
    """A table is a sequence of rows that is held as columns. Its rows are made when they are first used.

    A subclass is a dataclass whose fields are the columns, and pydantic validates those. In JSON it is a list of
    objects.
    """

    @classmethod
    @abstractmethod
    def columns_from_json(cls, rows: list[Any]) -> dict[str, Any]:
        """Return the columns of a peer's objects, not yet validated. It may raise LookupError or TypeError."""

    @abstractmethod
    def as_json(self) -> list[dict[str, Any]]:
        """Return the objects that stand for the rows in JSON."""

    @abstractmethod
    def _make_rows(self) -> Iterable[Row]: ...

    @cached_property
    def _rows(self) -> list[Row]:
        return list(self._make_rows())

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self._rows[index]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[Self], handler: GetCoreSchemaHandler) -> CoreSchema:
        fail_fast(handler.resolve_ref_schema(columns := handler(source)))
        return core_schema.no_info_before_validator_function(
            cls._before_validation,
            columns,
            serialization=core_schema.plain_serializer_function_ser_schema(cls.as_json),
        )

    @classmethod
    def _before_validation(cls, value: object) -> object:
        if isinstance(value, cls):
            return value
        if not isinstance(value, list):
            raise ValueError("it is not a list")
        try:
            return cls.columns_from_json(value)
        except KeyError as error:
            raise ValueError(f"an item has no {error}") from None
        except (LookupError, TypeError):
            raise ValueError("an item is not an object with the right fields") from None
