"""What a request is, and how it is numbered on a link."""

import operator
from typing import Any, Protocol, Self, dataclass_transform

from workers.protocol.calls import CallSpec
from workers.protocol.needs import need_from

CallKey = Any
"""A number that the call's client chose. A client in the coordinator's process may give the `Call` itself."""
_KINDS: list[type["Request"]] = []
_NUMBERS: dict[type["Request"], int] = {}


@dataclass_transform()
class Request(tuple[Any, ...]):
    """The base of all requests, like a NamedTuple whose fields are given by position.

    So many real NamedTuples would slow every worker's start.
    """

    def __init_subclass__(cls) -> None:
        cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[attr-defined, misc]
        for index, name in enumerate(cls.__annotations__):
            setattr(cls, name, property(operator.itemgetter(index)))
        _NUMBERS[cls] = len(_KINDS)
        _KINDS.append(cls)

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


class Asker(Protocol):
    def ask(self, request: Request, /) -> Any: ...
    def tell(self, request: Request, /) -> None: ...


def number_of(request: Request) -> int:
    return _NUMBERS[type(request)]


def _spec_from(fields: tuple[Any, ...]) -> CallSpec:
    spec = CallSpec._make(fields)
    return spec if spec.needs is None else spec._replace(needs=need_from(spec.needs))


def rebuild(number: int, fields: tuple[Any, ...]) -> Request:
    kind = _KINDS[number]
    names: tuple[str, ...] = kind.__match_args__  # type: ignore[attr-defined]
    if len(fields) != len(names):
        raise ValueError(f"{kind.__name__} has {len(names)} fields, not {len(fields)}")
    if "spec" not in names:
        return kind(*fields)
    return kind(*(_spec_from(field) if name == "spec" else field for name, field in zip(names, fields, strict=True)))
