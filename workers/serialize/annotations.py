"""Annotations and type aliases that Python evaluates only when asked: from 3.14 and 3.12 on, respectively.

What would evaluate them refers to all the globals of their module. So they are evaluated when they are pickled, and a
name that is not defined by then travels as a forward reference.
"""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterable
from typing import Any

import cloudpickle

from workers.signal_handlers import reraise_if_from_handler

_ARE_LAZY = sys.version_info >= (3, 14)
_annotationlib: Any = __import__("annotationlib") if _ARE_LAZY else None
_TypeAlias: Any = getattr(typing, "TypeAliasType", None)
_CLASS_CACHE = "__annotations_cache__"
EVALUATOR = "__annotate_func__"
"""A function that Python puts in each class with annotations. It is none of the user's code or data."""


class _Evaluating(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is _TypeAlias:
            return _reduce_alias(obj)
        if not _ARE_LAZY:
            return super().reducer_override(obj)
        if kind is _annotationlib.ForwardRef:
            return _reduce_reference(obj)
        try:
            reduced = super().reducer_override(obj)
        except Exception as error:
            reraise_if_from_handler(error)
            if kind is not types.FunctionType or obj.__annotate__ is None:
                raise
            return super().reducer_override(_with_annotations(obj))
        if issubclass(kind, type) and reduced is not NotImplemented and len(reduced) > 2:
            attributes = reduced[2][0]
            attributes.pop(_CLASS_CACHE, None)  # it is there once someone has looked, which must not change the pickle
            if "__annotations__" not in attributes and (annotations := _evaluated(obj)):
                attributes[_CLASS_CACHE] = annotations
        return reduced


Pickler: Any = _Evaluating if _TypeAlias else cloudpickle.Pickler
"""The base of all picklers that send functions and classes by value."""


def signature(f: Any) -> inspect.Signature:
    """Like `inspect.signature`, which would fail on an annotation that names something undefined."""
    options: dict[str, Any] = {"annotation_format": _annotationlib.Format.STRING} if _ARE_LAZY else {}
    return inspect.signature(f, **options)


def _evaluated(owner: Any) -> dict[str, Any]:
    for form in (_annotationlib.Format.FORWARDREF, _annotationlib.Format.STRING):
        try:
            return dict(_annotationlib.get_annotations(owner, format=form))
        except Exception:  # an annotation may be any expression, and the script itself never evaluates it
            continue
    return {}


def _with_annotations(f: types.FunctionType) -> types.FunctionType:
    """A copy of `f` with its annotations evaluated. The user's own should still find a name that is defined later."""
    copy = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
    for name in ("__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(f, name))
    copy.__annotations__ = _evaluated(f)
    return copy


def _reduce_reference(reference: Any) -> Any:
    make = functools.partial(
        _annotationlib.ForwardRef,
        module=reference.__forward_module__ or (reference.__globals__ or {}).get("__name__"),
        is_class=reference.__forward_is_class__,
    )
    return make, (reference.evaluate(format=_annotationlib.Format.STRING),)


def _reduce_alias(alias: Any) -> Any:
    module = alias.__module__
    if module != "__main__" and getattr(sys.modules.get(module), alias.__name__, None) is alias:
        return NotImplemented
    try:
        value = alias.__value__
    except Exception:
        value = Any
    parameters = [
        {typing.TypeVarTuple: "*", typing.ParamSpec: "**"}.get(type(one), "") + one.__name__
        for one in alias.__type_params__
    ]
    box: list[Any] = []  # filled last, as the value may refer to the alias
    return _make_alias, (module, alias.__name__, parameters, box), (box, value), None, None, fill_alias


def _make_alias(module: str, name: str, parameters: list[str], box: list[Any]) -> Any:
    """Make an alias by the `type` statement, as only there can its value come later.

    Stored pickles name this and `fill_alias`.
    """
    scope = {"__name__": module, "__box__": box}
    brackets = f"[{', '.join(parameters)}]" if parameters else ""
    exec(f"type {name}{brackets} = __box__[0]", scope)
    return scope[name]


def fill_alias(alias: Any, box_and_value: tuple[list[Any], Any]) -> None:
    box, value = box_and_value
    box.append(value)


def names_in(cls: type) -> Iterable[str]:
    """The names in the class's own annotations, if they can be evaluated."""
    try:
        return inspect.get_annotations(cls).keys()
    except Exception:
        return ()
