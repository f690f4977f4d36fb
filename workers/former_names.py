"""Stored pickles name the modules of the release that wrote them. This lets those that have since moved be imported."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = {"workers.parallel": "workers.api", "workers.wire": "workers.serialize", "workers.driver": "workers.api"}
_PACKAGES["workers.journal"] = "workers.store"
_MODULES = {"workers.launching": "workers.api.launching", "workers.running": "workers.execution.running"}


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _PACKAGES or name in _MODULES or name.rpartition(".")[0] in _PACKAGES:
            return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        package, _, last = module.__name__.rpartition(".")
        if module.__name__ not in _PACKAGES:
            present: ModuleType = import_module(_MODULES.get(module.__name__) or f"{_PACKAGES[package]}.{last}")
            module.__getattr__ = present.__getattribute__


def install() -> None:
    sys.meta_path.append(_Finder())
