"""The long lists of a manifest, held as columns, so that a model with many tensors does not cost an object for each."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import cached_property
from typing import TypeVar, overload

from rfork.util.parsing import FailsFast

Row = TypeVar("Row")


class Table(FailsFast, Sequence[Row]):
    """A table is a sequence of rows that is held as columns. Its rows are made when they are first used.

    A subclass is a dataclass whose fields are the columns. They are sent and validated as they are.
    """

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


def check_equally_long(*columns: Sized) -> None:
    """Raise ValueError unless these can be the columns of one table."""
    if len(set(map(len, columns))) > 1:
        raise ValueError("its columns differ in length")
