"""Loading what can be loaded of a pickle, so that one bad result does not cost the others of its batch.

It is many times slower than `pickle.loads`, and is for after that has failed.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

from workers import cpython
from workers.protocol.parcel import Payload
from workers.serialize import pickling

_TO_THE_MARK = -1
_MAKING = {
    pickle.STACK_GLOBAL: 2,
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.TUPLE1: 1,
    pickle.TUPLE2: 2,
    pickle.TUPLE3: 3,
    pickle.TUPLE: _TO_THE_MARK,
    pickle.FROZENSET: _TO_THE_MARK,
}
"""Opcodes that make an object, and how many they take from the stack."""
_FILLING = {
    pickle.BUILD: 1,
    pickle.POP: 1,  # drops the result of a function that has set the state of the object below
    pickle.APPEND: 1,
    pickle.SETITEM: 2,
    pickle.APPENDS: _TO_THE_MARK,
    pickle.SETITEMS: _TO_THE_MARK,
    pickle.ADDITEMS: _TO_THE_MARK,
}
"""Opcodes that put what they take into the object below it, and how many they take from the stack."""
_TUPLES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)


class Damage:
    """The objects that failed to load, and all that hold one."""

    def __init__(self) -> None:
        self._errors: dict[int, BaseException] = {}
        self._holders: dict[int, list[object]] = {}
        self._alive: list[object] = []  # so that no id is used twice

    def error_in(self, value: object) -> BaseException | None:
        return self._errors.get(id(value))

    def note(self, holder: object, parts: list[object], error: BaseException | None) -> None:
        if type(holder) in pickling.ATOMS:  # one object that everything shares, such as None
            return
        self._alive += holder, parts
        for part in parts:
            self._holders.setdefault(id(part), []).append(holder)
        spreading = [holder]
        while error is not None and spreading:  # in a cycle, others hold an object before it is complete
            if (key := id(spreading.pop())) not in self._errors:
                self._errors[key] = error
                spreading += self._holders.get(key, ())


def loads(payload: Payload) -> tuple[Any, Damage]:
    """Load a payload, and return its value and its `Damage`.

    Damaged lists and tuples keep their shape. Nothing else that is damaged is of any use.
    """
    damage = Damage()

    def unpickle(data: bytes | memoryview, buffers: Iterable[memoryview] = ()) -> Any:
        reader = cpython.PythonUnpickler(io.BytesIO(data), buffers=buffers)
        reader.dispatch = reader.dispatch | {
            opcode[0]: _guarded(opcode, reader.dispatch[opcode[0]], damage) for opcode in _MAKING | _FILLING
        }
        return reader.load()

    return pickling.loads(payload, unpickle), damage


def _guarded(opcode: bytes, step: Callable[[Any], None], damage: Damage) -> Callable[[Any], None]:
    makes, count = opcode in _MAKING, (_MAKING | _FILLING)[opcode]

    def guarded(reader: Any) -> None:
        if count == _TO_THE_MARK:
            parts, stack, depth = list(reader.stack), reader.metastack[-1], len(reader.metastack) - 1
            height = len(stack)
        else:
            parts, stack, depth = reader.stack[-count:], reader.stack, len(reader.metastack)
            height = len(stack) - count
        if not makes and height < 1:  # a POP with no object below
            return step(reader)
        target = [] if makes else [stack[height - 1]]
        error = next((found for found in map(damage.error_in, parts + target) if found is not None), None)
        is_done = False
        if error is None or opcode in _TUPLES or (target and type(target[0]) is list):
            try:
                step(reader)
                is_done = True
            except (Exception, SystemExit) as failure:
                error = error or failure
        if not is_done:
            del reader.metastack[depth:], stack[height:]
            reader.stack, reader.append = stack, stack.append
            stack += [object()] * makes
        damage.note(stack[-1], parts, error)

    return guarded
