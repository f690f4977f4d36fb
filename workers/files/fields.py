"""Templates whose `{fields}` are filled from an item's arguments: a command's line, or the name of a folder."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from workers.observe.text import counted, listed

_PIECE = re.compile(
    r"(\{\{)|(\}\})|(?<!\$)\{(?P<name>|\w[\w-]*)(?P<inner>(?:\.[^\W\d]\w*)*)(?::(?P<spec>[\w<>^=+#.,%-]+))?\}"
)
"""Matches a field or a doubled brace.

Other braces stay as they are, as in `${HOME}`, `{1..3}` or `awk '{print $1}'`.
"""
BUILT_IN = ("index", "cpus", "ranks")


class Field(NamedTuple):
    name: str | int
    attributes: tuple[str, ...]
    spec: str
    is_automatic: bool
    text: str


class FieldTemplate:
    """A parsed template, whose `pieces` are text and fields by turns."""

    def __init__(self, text: str, first_number: int = 0) -> None:
        self.pieces: list[str | Field] = [""]
        self.next_number, depth, at = first_number, 0, 0
        for found in _PIECE.finditer(text):
            self._add_text(text[at : found.start()])
            at = found.end()
            if found[1] or found[2]:
                self._add_text("{" if found[1] else "}" if depth else "}}")
                depth = depth + 1 if found[1] else max(depth - 1, 0)
                continue
            given = found["name"]
            name = int(given) if given.isdecimal() else given or self.next_number
            self.next_number += not given
            attributes = tuple(found["inner"].split(".")[1:])
            self.pieces += [Field(name, attributes, found["spec"] or "", not given, found[0]), ""]
        self._add_text(text[at:])
        self.fields = [piece for piece in self.pieces if isinstance(piece, Field)]

    def filled(self, text_of: Callable[[Field], str]) -> str:
        return "".join(piece if isinstance(piece, str) else text_of(piece) for piece in self.pieces)

    def _add_text(self, text: str) -> None:
        self.pieces[-1] += text  # type: ignore[operator]


class Word(str):
    """A value from a command line. Stored maps name this class and the next: keep them."""

    file: Any = None
    """The File that it names, if that is to be in the item's folder."""

    def __getattr__(self, name: str) -> str:
        if name not in ("name", "stem", "suffix", "parent"):
            raise AttributeError(name)
        return str(getattr(pathlib.PurePath(self), name))


class Row(tuple[Word, ...]):
    """An item from a command line. Some of its values may have names."""

    places: Mapping[str, int] = {}

    @classmethod
    def of(cls, values: Sequence[Word], places: Mapping[str, int]) -> "Row":
        vars(row := cls(values)).update({"places": places} if places else {})
        return row

    def _asdict(self) -> dict[str, Word]:
        return {name: self[at] for name, at in self.places.items()}


class Values:
    """What one item has for the fields. `built_in` gives those that it does not have itself."""

    def __init__(self, args: Sequence[Any], named: Mapping[str, Any], built_in: Callable[[str], Any]) -> None:
        self._named = {name: value for one in args for name, value in _members(one).items()} | dict(named)
        is_spread = len(args) == 1 and isinstance(args[0], tuple)
        self._args, self._built_in = args[0] if is_spread else args, built_in

    @property
    def files(self) -> list[Any]:
        return [one.file for one in self._args if type(one) is Word and one.file is not None]

    def of(self, field: Field) -> Any:
        """The field's value. Raises ValueError if the item has none that fits."""
        name = 0 if field.is_automatic and len(self._args) == 1 else field.name
        if isinstance(name, int):
            if name >= len(self._args):
                raise ValueError(
                    f"{field.text} is argument {name + 1}, but the item has {counted(len(self._args), 'argument')}."
                )
            value = self._args[name]
        elif name in self._named:
            value = self._named[name]
        elif name in BUILT_IN:
            value = self._built_in(name)
        else:
            known = listed([*map(str, self._named), *BUILT_IN], 20)
            raise ValueError(
                f"The item has no field {field.text}. There are {known}. For braces, write {{{field.text}}}."
            )
        for attribute in field.attributes:
            if not hasattr(value, attribute):
                raise ValueError(f"{field.text} cannot be filled in: {value!r} has no {attribute!r}.")
            value = getattr(value, attribute)
        if isinstance(value, Mapping):
            raise ValueError(
                f"{field.text} stands for a whole dict. Name one of its fields: {listed(list(map(str, value)))}."
            )
        return value


def text_of(value: Any, field: Field) -> str:
    """The value as text, in the field's format. Raises ValueError if that fails or holds a NUL character."""
    try:
        text = format(os.fsdecode(value) if isinstance(value, os.PathLike | bytes) else value, field.spec)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{field.text} cannot be filled in with {value!r}: {error}") from None
    if "\0" in text:
        raise ValueError(f"{field.text} cannot be filled in with {value!r}, which holds a NUL character.")
    return text


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else {}
