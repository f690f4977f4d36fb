"""The names by which stored pickles know this library's functions and classes.

A pickle names a function by the module that held it then. So whatever a result, a checkpoint or a saved call may name
must stay where it is, or get a line here. Besides the public names, those are the functions that `__reduce__` and
`reducer_override` return: in `serialize`, `store/values.py`, `client/packing.py` and the modules of handles and jobs.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

_PACKAGES = {
    "workers.driver": "workers.api",
    "workers.journal": "workers.store",
    "workers.parallel": "workers.api",
    "workers.wire": "workers.serialize",
}
"""Former packages, each with the package in which its modules are now looked for."""
_MODULES = {
    "workers.api.attaching": "workers.api.attach",
    "workers.api.executor": "workers.integrations.executor",
    "workers.api.gang": "workers.api.calls",
    "workers.api.gang_rank": "workers.worker.gang_rank",
    "workers.api.inputs": "workers.client.packing",
    "workers.api.joblib_backend": "workers.integrations.joblib_backend",
    "workers.api.stash": "workers.client.buffer_cache",
    "workers.api.watching": "workers.api.roster",
    "workers.execution.running": "workers.worker.running",
    "workers.launching": "workers.api.launching",
    "workers.node.start": "workers.worker.start",
    "workers.running": "workers.worker.running",
    "workers.serialize.identities": "workers.serialize.homes",
}
_GONE = {"workers.execution", "workers.journal", "workers.node", "workers.parallel", "workers.wire"}
AS_RELEASED = {"Executor": "workers.api.executor", "remote_gang": "workers.api.gang"}
"""The modules of the public names that an item may use and that have moved. Version 1 of the digests holds those."""


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _GONE or name in _MODULES or name.rpartition(".")[0] in _PACKAGES:
            return ModuleSpec(name, self, is_package=name in _GONE)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        package, _, last = (name := module.__name__).rpartition(".")
        if name not in _GONE:
            later = f"{_PACKAGES[package]}.{last}" if package in _PACKAGES else name
            module.__getattr__ = import_module(_MODULES.get(later, later)).__getattribute__


def install() -> None:
    sys.meta_path.append(_Finder())
