"""Objects of libraries whose plain copy would silently do something else on a worker."""

import sys
from typing import Any

from workers.errors import PayloadError

_LOST = (
    "This Optuna trial came with a copy of its study, so what it suggests or reports here would never reach yours."
    " Call `trial.suggest_...` in the script and send the values, or give the study a `storage` that all share."
)


def reduce(value: Any) -> Any:
    kind = type(value)
    if kind.__name__ == "Trial" and type(getattr(value, "storage", None)).__name__ == "InMemoryStorage":
        return _read_only_trial, (kind, vars(value))
    if kind.__name__ == "Core" and kind.__module__ == "loguru._logger" and value is sys.modules["loguru"].logger._core:
        return _own_sinks, ()
    return NotImplemented


def _read_only_trial(kind: Any, attributes: dict[str, Any]) -> Any:
    trial = kind.__new__(kind)
    vars(trial).update(attributes, storage=_ReadOnly(attributes["storage"]))
    return trial


class _ReadOnly:
    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        if name.startswith("set_"):
            raise PayloadError(_LOST)
        return getattr(object.__getattribute__(self, "_storage"), name)


def _own_sinks() -> Any:
    """A worker's loguru passes its records on to the script's."""
    import loguru  # type: ignore[import-not-found, unused-ignore]

    return vars(loguru.logger)["_core"]
