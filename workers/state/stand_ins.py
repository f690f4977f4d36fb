"""What a worker puts in place of a value that it does not have. Any use gets the value, or raises and names it."""

import operator
from collections.abc import Callable
from typing import Any

_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        one.__name__: one for one in (len, iter, next, reversed, bool, int, float, complex, bytes, str, repr, hash, abs)
    },
    **{name: getattr(operator, f"__{name}__") for name in f"{_BINARY} lt le eq ne gt ge neg pos invert index".split()},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "call")},
    **{f"i{name}": getattr(operator, f"i{name}") for name in _BINARY.split()},
    "format": format,
    "getattribute": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "buffer": lambda value, _: memoryview(value),
}


class StandIn:
    __slots__ = ("obtain",)

    def __init__(self, obtain: Callable[[], Any]) -> None:
        object.__setattr__(self, "obtain", obtain)


def obtained(value: Any) -> Any:
    return object.__getattribute__(value, "obtain")() if type(value) is StandIn else value


def _forward(name: str, operation: Callable[..., Any]) -> None:
    setattr(StandIn, f"__{name}__", lambda self, /, *args, **kwargs: operation(obtained(self), *args, **kwargs))


for _name, _operation in _OPERATIONS.items():
    _forward(_name, _operation)
for _name in [*(f"r{one}" for one in _BINARY.split()), "enter", "exit", "fspath"]:
    _forward(_name, lambda value, *args, name=f"__{_name}__": getattr(value, name)(*args))
