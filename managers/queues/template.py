"""A site's Jinja2 template, rendered in a sandbox with pysqa's variables."""

import functools
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import TemplateSyntaxError, meta
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from managers.queues.folders import LARGEST_FILE, Folder, near_file
from managers.queues.limits import Incomplete
from managers.queues.values import Value, plain_key, slip_for

VARIABLES = ("job_name", "working_directory", "cores", "memory_max", "run_time_max", "dependency_list", "command")
_MOST_STEPS = 100_000
_OPTION_BEHIND = {"memory_max": "memory", "run_time_max": "time"}
_PER_CORE_FLAG = re.compile(r"(--mem-per-cpu[= ]|\bpv?mem=|^#\$.*\w*(mem|rss|data)\w*=)\s*[\"']?$")
"""The end of the text before a value that is for each core. Grid Engine counts all memory per slot."""


class Template:
    """A queue's script template. Raises ValueError, naming the file and the line, for any mistake."""

    def __init__(self, script: Value, folder: Folder) -> None:
        self.file = folder.label(script.text())
        if (source := folder.read(script.text())) is None:
            raise script.mistake(f"there is no file {self.file}.{near_file(folder, script.text())}")
        self.source = source
        try:
            self.variables = meta.find_undeclared_variables(_SANDBOX.parse(source))
            _compiled(source)
        except TemplateSyntaxError as error:
            raise self.mistake(error.lineno, f"not valid Jinja2: {error.message}") from None
        except RecursionError:
            raise self.mistake(None, "it is nested too deeply.") from None
        for name in sorted(self.variables - set(VARIABLES)):
            if meant := slip_for(name.lower(), VARIABLES):
                line = self.line_of(rf"\{{[{{%][^}}]*\b{name}\b")
                raise self.mistake(line, f"unknown variable {name!r}. Did you mean {meant!r}?")
        unit = re.search(r"\{\{[^}]*\bmemory_max\b[^}]*\}\}([kmgt])", source, re.IGNORECASE)
        self.memory_unit = unit[1].upper() if unit else None
        """The unit that the template prints after `memory_max`, and so expects that number in."""

    @property
    def user_variables(self) -> set[str]:
        """The template's variables that are the user's to set."""
        return self.variables - set(VARIABLES)

    def variables_in(self, given: Mapping[str, object]) -> dict[str, object]:
        """The user's variables that have a value in `given`: under their own name, or else as a file's key."""
        keys = {name: name if name in given else plain_key(name) for name in self.user_variables}
        return {name: given[key] for name, key in sorted(keys.items()) if key in given}

    @property
    def memory_is_per_core(self) -> bool:
        """Whether the template takes `memory_max` to be for one core, going by the first directive that prints it."""
        found = re.search(r"^(?:\{%.*?%\})?(#\S.*?)\{\{([^}]*\bmemory_max\b[^}]*)", self.source, re.MULTILINE)
        if not found or re.search(r"/\s*cores\b", found[2]):
            return False
        return bool(_PER_CORE_FLAG.search(found[1]) or re.search(r"\*\s*cores\b|\bcores\s*\*", found[2]))

    def render(self, variables: Mapping[str, object]) -> str:
        pieces, size = [], 0
        try:
            for piece in _compiled(self.source).generate({**variables, "range": _limited_range()}):
                pieces.append(piece)
                if (size := size + len(piece)) > LARGEST_FILE:
                    raise SecurityError(f"it makes more than {LARGEST_FILE >> 10} KiB of text")
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"
            ]
            line = lines[-1] if lines else None
            text = self.source.split("\n")[line - 1] if line else ""
            unset = [option for name, option in _OPTION_BEHIND.items() if name in text and variables[name] is None]
            if unset:
                raise Incomplete(f"{self.file}, line {line}: this line needs {unset[0]}=.") from None
            raise self.mistake(line, f"{error}.") from None
        return "".join(pieces)

    def line_of(self, pattern: str) -> int | None:
        found = re.search(pattern, self.source, re.MULTILINE)
        return self.source.count("\n", 0, found.end()) + 1 if found else None

    def mistake(self, line: int | None, text: str) -> ValueError:
        return ValueError(f"{self.file}, line {line}: {text}" if line else f"{self.file}: {text}")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            huge = abs(right) > 64 or abs(left) > 2**64
        else:
            sizes = [len(side) if isinstance(side, str | list | tuple) else None for side in (left, right)]
            huge = any(size and size * times > LARGEST_FILE for size, times in zip(sizes, (right, left), strict=True))
        if huge:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _printable(value: object) -> object:
    if value is None:
        raise ValueError("it prints a value that is not set")
    return value


_SANDBOX = _Sandbox(finalize=_printable, keep_trailing_newline=True)
_compiled = functools.lru_cache(_SANDBOX.from_string)
"""Compiles a template, with a cache. It is apart from `Template`, which is pickled with a detached job's manager."""


def _limited_range() -> Callable[..., range]:
    """A `range` that limits the steps of all loops together. The sandbox limits each range, but not nested loops."""
    steps = 0

    def limited(*bounds: int) -> range:
        nonlocal steps
        if (steps := steps + len(range(*bounds))) > _MOST_STEPS:
            raise SecurityError(f"its loops take more than {_MOST_STEPS} steps")
        return range(*bounds)

    return limited
