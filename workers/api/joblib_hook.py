"""Registers the joblib backend "workers": now if joblib is loaded, and else if and when the user imports it."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from workers.shipping import hooks


@functools.cache
def offer_backend() -> None:
    hooks.watch("joblib".__eq__, _importing)
    if sys.modules.get("joblib") is not None:
        import joblib  # waits, if another thread is still loading it

        _register(joblib)


@contextlib.contextmanager
def _importing(joblib: ModuleType) -> Iterator[None]:
    yield
    _register(joblib)


def _register(joblib: ModuleType) -> None:
    if hasattr(joblib, "register_parallel_backend"):  # not some script that happens to have the name
        joblib.register_parallel_backend("workers", _make_backend)


def _make_backend(**options: Any) -> object:
    from workers.api.joblib_backend import WorkersBackend

    return WorkersBackend(**options)
