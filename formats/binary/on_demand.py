"""Columns that are decoded when they are first read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

Column = TypeVar("Column")


class OnDemand(Mapping[str, Column]):
    def __init__(self, names: Collection[str], decode: Callable[[str], Column]) -> None:
        self._names, self._decode = names, decode
        self._decoded: dict[str, Column] = {}

    def __getitem__(self, name: str) -> Column:
        if name not in self._decoded:
            if name not in self._names:
                raise KeyError(name)
            self._decoded[name] = self._decode(name)
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
