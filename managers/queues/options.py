"""Which manager a `queue_type` means, and which options that takes."""

import inspect
from collections.abc import Mapping
from typing import Any, get_type_hints

from managers.base import ClusterManager
from managers.lookup import find_manager
from managers.queues.files import Queue
from managers.queues.values import suggestion

_PYSQA_TYPES = {"SLURM": "slurm", "GENT": "slurm", "SGE": "gridengine", "TORQUE": "pbs", "LSF": "lsf", "FLUX": "flux"}
_WITHOUT_MANAGER = {"MOAB": "Use TORQUE or SLURM, whichever Moab runs on."}
_ADDITIVE = ("setup", "options", "include")


def manager_type(queue: Queue) -> type[ClusterManager]:
    try:
        return find_manager(_PYSQA_TYPES.get(queue.type, queue.type))
    except LookupError as error:
        if queue.type in _WITHOUT_MANAGER:
            raise queue.kind.mistake(f"there is no manager for {queue.type}. {_WITHOUT_MANAGER[queue.type]}") from None
        near = suggestion(queue.type, [*_PYSQA_TYPES, "REMOTE"])
        raise queue.kind.mistake(f"unknown type {queue.type!r}.{near}" if near else str(error)) from None


def option_types(kind: type[ClusterManager]) -> dict[str, Any]:
    """The type of each argument that can be written in a file."""
    hints = get_type_hints(kind.__init__)
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    named = {p.name: hints.get(p.name, str) for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return {name: hint for name, hint in (get_type_hints(kind.option_types) | named).items() if name != "template"}


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """So that asking for one more variable or flag does not drop those that the site needs."""
    merged = {**base, **top}
    for name in base.keys() & top.keys():
        if base[name] is None or top[name] is None:
            continue
        if name == "env" and isinstance(top[name], Mapping):
            merged[name] = {**base[name], **top[name]}
        elif name in _ADDITIVE:
            merged[name] = [*as_list(base[name]), *as_list(top[name])]
    return merged


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
