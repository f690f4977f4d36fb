"""The script's globals that went to workers with code that stays there: a kept value's, or an `everywhere` call's.

A later call that only holds the handle does not bring them, so its snapshot has those that have changed since.
"""

import sys
import types
from collections.abc import Iterable
from typing import Any

from workers.serialize import pickling
from workers.serialize.lookups import global_names
from workers.signal_handlers import reraise_if_from_handler
from workers.state import contents, values

_TOO_LARGE = "it has changed since a kept value or everywhere() took it along, and only a call that names it gets it"


class LastingGlobals:
    def __init__(self) -> None:
        self._sent: dict[str, object] = {}
        self._used_later: set[str] = set()
        """Not those that only a maker itself names, as in `remote_keep(lambda: Model(DATA))`: it runs once."""

    def note(self, code: Iterable[Any], maker: object) -> None:
        main = vars(sys.modules["__main__"])
        for f in [one for one in code if type(one) is types.FunctionType and one.__globals__ is main]:
            names = global_names(f.__code__, "LOAD_GLOBAL") & main.keys()
            if f is not maker or any(type(one) is types.CodeType for one in f.__code__.co_consts):
                for name in names - self._used_later:
                    is_unchanged = name not in self._sent or self._sent[name] == self._fingerprint(name)
                    self._used_later.add(name)
                    self._sent[name] = self._fingerprint(name) if is_unchanged else None
            for name in names - self._sent.keys():
                self._sent[name] = self._fingerprint(name)

    def _fingerprint(self, name: str) -> object:
        is_compared = name in self._used_later and self._sent.get(name, True) is not None
        return _fingerprint(vars(sys.modules["__main__"])[name], with_contents=is_compared)

    def changed(self) -> dict[str, bytes | str]:
        """Each with its pickle, or why there is none."""
        main, found = vars(sys.modules["__main__"]), dict[str, bytes | str]()
        for name, sent in list(self._sent.items()):
            if name in main and (now := self._fingerprint(name)) != sent:
                self._sent[name] = None  # workers may have had any value by now
                found[name] = _TOO_LARGE if type(now) is int else pickled_or_why_not(main[name])
        return found


def pickled_or_why_not(value: object) -> bytes | str:
    try:
        return pickling.dumps_whole(value)
    except Exception as error:
        reraise_if_from_handler(error)
        return f"it cannot be pickled ({error!r})"


def _fingerprint(value: object, *, with_contents: bool) -> object:
    """An int for what is too large to send unasked: its digest if `with_contents`, and else its id."""
    if contents.is_constant(value):
        return type(value), repr(value)
    if isinstance(value, type | types.FunctionType | types.ModuleType):  # the globals of those have their own
        return (id(value),)
    try:
        with values.quietly():
            try:
                pickled = values.pickled(value, {}, only_if_small=True)
            except values.TooLarge:
                return values.digest_of(value, {})[0] if with_contents else id(value)
        return id(value) if pickled.refs else pickled.data
    except Exception as error:
        reraise_if_from_handler(error)
        return id(value)
