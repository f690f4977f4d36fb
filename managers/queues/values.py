"""YAML values that know where they were written.

No object is ever constructed from a file. A scalar stays text until its key says what it should be, so YAML's guesses
(`1:30:00` is 5400, `0123` is 83, `no` is False) never apply.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from types import UnionType
from typing import Any, Union, final, get_args, get_origin

import yaml

_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|timestamp|merge|value)")
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_MOST_MERGES = 100
_CURLY_OPENING = re.compile(r"(?:^|=)\s*[\u2018-\u201f\u00ab\u00bb\u2039\u203a\uff02]", re.MULTILINE)
"""A curly opening quote, as word processors and web pages write. To YAML and to the shell it is an ordinary letter."""
_CURLY_FIX = "Use straight quotes (\" or ')."


class Flag(str):
    """A word such as `no`: a template may test it, or print it for a scheduler. Registries store it under this name."""

    def __bool__(self) -> bool:
        return _FLAGS[self.lower()]

    def __eq__(self, other: object) -> bool:
        return other == (bool(self) if isinstance(other, bool) else str(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Number(int):
    """A whole number that a template may also compare with text, or join to it. Registries store it under this name."""

    def __add__(self, other: Any) -> Any:
        return (str(self) if isinstance(other, str) else int(self)) + other

    def __radd__(self, other: Any) -> Any:
        return other + (str(self) if isinstance(other, str) else int(self))

    def __eq__(self, other: object) -> bool:
        return other == (str(self) if isinstance(other, str) else int(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


@final
@dataclass(frozen=True)
class Value:
    node: yaml.Node
    file: str
    key: str = ""
    line: int | None = None

    @classmethod
    def parse(cls, text: str, file: str) -> "Value":
        text = "\n".join(line.rstrip() for line in text.split("\n"))  # PyYAML refuses a tab that nobody can see
        try:
            node = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise ValueError(_syntax_error(error, text, file)) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ValueError(f"{file}, line {line}: remove the control character here.") from None
        except RecursionError:
            raise ValueError(f"{file} is nested too deeply to be a queue file.") from None
        if node is None:
            raise ValueError(f"{file} is empty.")
        return cls(node, file)

    @classmethod
    def typed(cls, key: str, texts: Sequence[str], origin: str) -> "Value":
        """A value from the command line, where a key that is given several times makes a list."""
        scalars = [yaml.ScalarNode("tag:yaml.org,2002:str", text) for text in texts]
        return cls(
            scalars[0] if len(scalars) == 1 else yaml.SequenceNode("tag:yaml.org,2002:seq", scalars), origin, key
        )

    def remark(self, text: str) -> str:
        where = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{where}: {text}" if not self.key or text.startswith(self.key) else f"{where}: {self.key}: {text}"

    def mistake(self, text: str) -> ValueError:
        return ValueError(self.remark(text))

    @property
    def is_null(self) -> bool:
        # `None` is what pysqa's users, who think in Python, often write.
        return self.node.tag.endswith(":null") or (self.node.value == "None" and not self.is_quoted)

    @property
    def is_quoted(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and bool(self.node.style)

    def text(self) -> str:
        self._expect(yaml.ScalarNode, "a single value")
        in_quotes = getattr(self.node, "style", None) in ("'", '"')
        is_literal = in_quotes or self.key == "description" or not self.node.start_mark  # as from the command line
        if not is_literal and _CURLY_OPENING.search(self.node.value):
            raise self.mistake(
                f"these are curly quotes. {_CURLY_FIX} If they are meant, put the whole value in quotes."
            )
        return str(self.node.value).strip()

    def whole(self) -> int:
        if not (found := re.fullmatch(r"\+?([0-9][0-9_]{0,17})(?:\.0)?", self.text())):
            raise self.mistake(f"expected a whole number, not {self.text()!r}.")
        return int(found[1].replace("_", ""))

    def flag(self) -> bool:
        if self.text().lower() not in _FLAGS:
            raise self.mistake(f"expected true or false, not {self.text()!r}.")
        return _FLAGS[self.text().lower()]

    def items(self) -> list["Value"]:
        """The members of a list. A single value counts as a list of one."""
        if isinstance(self.node, yaml.ScalarNode):
            return [self]
        self._expect(yaml.SequenceNode, "a value or a list")
        return [
            Value(node, self.file, self.key, node.start_mark and node.start_mark.line + 1) for node in self.node.value
        ]

    def entries(self) -> dict[str, "Value"]:
        """A mapping's values by their names as written, with those that `<<` brings in."""
        found: dict[str, Value] = {}
        sources = [] if self.is_null else [self]
        count = 0
        while sources:  # depth first, as YAML has it: a mapping and all that it merges win over the next in a list
            if (count := count + 1) > _MOST_MERGES:
                raise self.mistake(f"`<<` brings in more than {_MOST_MERGES} mappings, or one that holds itself.")
            own = sources.pop(0)._own_entries()
            if merged := own.pop("<<", None):
                sources[:0] = [merged] if isinstance(merged.node, yaml.MappingNode) else merged.items()
            found |= {name: value for name, value in own.items() if name not in found}
        return found

    def settings(self) -> dict[str, "Value"]:
        """Like `entries`, for keys, in which letter case and `-` for `_` make no difference."""
        found: dict[str, Value] = {}
        for name, value in self.entries().items():
            earlier = found.setdefault(plain_key(name), value)
            if earlier is not value:
                raise value.mistake(f"already given on line {earlier.line}.")
        return found

    def option(self, annotation: Any) -> Any:
        """The value as a manager's option of that type takes it."""
        choices = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
        kinds = {get_origin(choice) or choice for choice in choices}
        if self.is_null:
            return None
        if bool in kinds:
            return self.flag()
        if int in kinds and str not in kinds and float not in kinds:
            return self.whole()
        if float in kinds and re.fullmatch(r"[0-9]+(\.[0-9]+)?", self.text()):
            return int(self.text()) if int in kinds and self.text().isdigit() else float(self.text())
        if kinds & {Mapping, dict} and (isinstance(self.node, yaml.MappingNode) or str not in kinds):
            return {name: value._as_written() for name, value in self.entries().items()}
        if kinds & {Sequence, Iterable, list} and (isinstance(self.node, yaml.SequenceNode) or str not in kinds):
            return [item.text() for item in self.items()]
        return self.text()

    def variable(self) -> object:
        """The value for a template. A truth value or a whole number acts as one, and still prints as written."""
        if self.is_null:
            return None
        if isinstance(self.node, yaml.SequenceNode):
            return [item._scalar_variable() for item in self.items()]
        return self._scalar_variable()

    def _scalar_variable(self) -> object:
        text = self.text()
        if self.is_quoted:
            return text
        if text.lower() in _FLAGS:
            return Flag(text)
        return Number(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text

    def _as_written(self) -> str:
        self.text()
        return str(self.node.value)

    def _own_entries(self) -> dict[str, "Value"]:
        self._expect(yaml.MappingNode, "`key: value` pairs")
        own: dict[str, Value] = {}
        for key, node in self.node.value:
            line = key.start_mark.line + 1
            name = Value(key, self.file, self.key, line).text()
            value = Value(node, self.file, name, line)
            if ":" in name and value.is_null:  # `{cores_max:8}` is one key to YAML
                raise Value(key, self.file, name.partition(":")[0], line).mistake("put a space after the colon.")
            if own.setdefault(name, value) is not value:
                raise value.mistake(f"already given on line {own[name].line}.")
        return own

    def _expect(self, kind: type[yaml.Node], wanted: str) -> None:
        if not _STANDARD_TAG.fullmatch(self.node.tag):
            raise self.mistake(f"the tag {self.node.tag.replace('tag:yaml.org,2002:', '!!')} is not allowed.")
        if not isinstance(self.node, kind):
            hint = " Put text that holds `: ` in quotes." if isinstance(self.node, yaml.MappingNode) else ""
            raise self.mistake(f"expected {wanted}, not a {self.node.id}.{hint}")  # type: ignore[attr-defined]


def plain_key(name: str) -> str:
    return re.sub(r"[-\s]", "_", name.lower())


def suggestion(name: str, known: Iterable[str]) -> str:
    by_lower_case = {other.lower(): other for other in known}
    near = get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[near[0]]!r}?" if near else ""


def slip_for(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one is too close to, to be anything but a typing mistake."""
    names = sorted(known)
    swapped = [other for other in names if sorted(other) == sorted(name)]
    return next(iter(swapped or get_close_matches(name, names, n=1, cutoff=0.85)), None)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> str:
    """The message for a YAML error, without PyYAML's excerpt, which might show a password."""
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    begun = error.context_mark and error.context_mark.line + 1
    context = f" ({error.context}, from line {begun})" if begun and begun != line else ""
    written = text.split("\n")[min(line - 1, text.count("\n"))]
    if "\t" in written:
        fix = "Use spaces here, not tabs."
    elif any(map(_CURLY_OPENING.search, written.split())):
        fix = _CURLY_FIX
    else:
        fix = "Check the indentation, the brackets and the space after each `:`."
    return f"{file}, line {line}: not valid YAML: {error.problem}{context}. {fix}"
