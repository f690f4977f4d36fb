"""A job's items as the rows of a table."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from workers.api.statuses import ItemStatus

_COLUMNS = ("state", "result", "error", "time", "memory", "code")


def row_of(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], status: ItemStatus, value: Any, code: int
) -> dict[str, Any]:
    given = {parameters[at] if at < len(parameters) else f"arg{at + 1}": one for at, one in enumerate(args)} | dict(
        kwargs
    )
    row = apart_from(_COLUMNS, given)
    for name, argument in given.items():
        _spread(row, name, argument)
    error = status.reason if status.state in ("failed", "lost") else None
    row.update(zip(_COLUMNS, (status.state, value, error, status.run_time, status.peak_memory, code), strict=True))
    _spread(row, "result", value)
    return row


def apart_from(taken: Collection[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """An argument that has the name of one of our columns gets `arg_` before it."""
    renamed = {}
    for name, value in arguments.items():
        free = name
        while free in taken or (free != name and free in arguments):
            free = f"arg_{free}"
        renamed[free] = value
    return renamed


def _spread(row: dict[str, Any], holder: str, value: Any) -> None:
    """A column for each field. One whose name is taken gets that of its holder before it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    for name, member in value.items() if isinstance(value, dict) and all(type(key) is str for key in value) else ():
        while name in row or name in _COLUMNS:
            name = f"{holder}_{name}"
        row[name] = member
