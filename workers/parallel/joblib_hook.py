"""Registers the joblib backend "workers": now if joblib is loaded, and else if and when the user imports it."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def offer_backend() -> None:
    if sys.modules.get("joblib") is not None:
        import joblib  # waits, if another thread is still loading it

        _register(joblib)
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _register(joblib: ModuleType) -> None:
    if hasattr(joblib, "register_parallel_backend"):  # not some script that happens to have the name
        joblib.register_parallel_backend("workers", _make_backend)


def _make_backend(**options: Any) -> object:
    from workers.parallel.joblib_backend import WorkersBackend

    return WorkersBackend(**options)


class _Watcher:
    """Lets the other finders find joblib, and puts itself between their loader and the import."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "joblib":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
