"""Dataclasses that are quick to define.

The standard library compiles up to six methods for each class, which for all of ours took a fifth
of a small conversion. These methods are written once instead. Public classes keep the standard
decorator, for its signatures, and a class must use the same one as its base.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]


def _define(cls: Any = None, /, *, frozen: bool = False, eq: bool = True) -> Any:
    if cls is None:
        return lambda cls: _define(cls, frozen=frozen, eq=eq)
    # Without a docstring, the standard decorator would spell out a signature.
    cls.__doc__ = cls.__doc__ or cls.__name__
    cls = dataclasses.dataclass(cls, init=False, repr=False, eq=False)
    methods: dict[str, Any] = {"__init__": _initialiser(cls), "__repr__": _describe}
    if eq:
        methods |= {"__eq__": _equals, "__hash__": _hash if frozen else None}
    if frozen:
        methods |= {"__setattr__": _refuse, "__delattr__": _refuse}
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


def _initialiser(cls: Any) -> Callable[..., None]:
    fields = dataclasses.fields(cls)
    names = [field.name for field in fields]

    def initialise(self: object, /, *given: object, **named: object) -> None:
        values = vars(self)
        values.update(zip(names, given, strict=False))
        for field in fields[len(given) :]:
            values[field.name] = named.pop(field.name) if field.name in named else _default(field)
        if named or len(given) > len(names):
            raise TypeError(f"{cls.__name__} takes each of {', '.join(names)} once")

    return initialise


def _default(field: "dataclasses.Field[Any]") -> object:
    if field.default is not dataclasses.MISSING:
        return field.default
    if field.default_factory is dataclasses.MISSING:
        raise TypeError(f"the field {field.name} needs a value")
    return field.default_factory()


def _values(self: Any) -> tuple[object, ...]:
    return tuple(map(vars(self).get, self.__match_args__))


def _describe(self: Any) -> str:
    fields = (f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
    return f"{type(self).__qualname__}({', '.join(fields)})"


def _equals(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_values(self))


def _refuse(self: Any, name: str, *value: object) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name}")


if TYPE_CHECKING:
    from dataclasses import dataclass
else:
    dataclass = _define
