"""Running something of ours around the import of chosen modules, whichever finder finds them."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from workers.snapshot import project

Around = Callable[[ModuleType], contextlib.AbstractContextManager[object]]
"""A function that gives a context to enter before a module's code runs, and to leave after."""


class _Hooks:
    def __init__(self) -> None:
        self.watchers: list[tuple[Callable[[str], bool], Around]] = []
        self.after_each: Callable[[str], object] | None = None
        self._searches: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if project.searching.active or not (self.after_each or any(wants(name) for wants, _ in self.watchers)):
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        if (search := (threading.get_ident(), name)) in self._searches:  # one of those asks all the others in turn
            return None
        try:
            self._searches.add(search)
            spec = hooked(next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None))
        finally:
            self._searches.discard(search)
        if self.after_each and type(spec) is ModuleSpec and not isinstance(spec.loader, _Loader):
            _at_end(spec, functools.partial(self.after_each, name))
        return spec


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, loader: Any, arounds: list[Around]) -> None:
        self._loader, self._arounds = loader, arounds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with contextlib.ExitStack() as stack:
            for around in self._arounds:
                stack.enter_context(around(module))
            self._loader.exec_module(module)


_hooks = _Hooks()


def watch(wants: Callable[[str], bool], around: Around) -> None:
    """Run `around` around the import of each module whose name `wants` accepts.

    A finder that stands before these hooks must pass its specs through `hooked`.
    """
    _hooks.watchers.append((wants, around))
    if _hooks not in sys.meta_path:
        go_first()


def after_each(then: Callable[[str], object] | None) -> None:
    """Call `then` with the name of every module that nobody watches, once that has been imported."""
    _hooks.after_each = then


def go_first() -> None:
    # A new list, as an import in another thread may be walking the old one.
    sys.meta_path = [_hooks, *(finder for finder in sys.meta_path if finder is not _hooks)]


def unwatch(around: Around) -> None:
    _hooks.watchers = [watcher for watcher in _hooks.watchers if watcher[1] != around]


def hooked(spec: ModuleSpec | None) -> ModuleSpec | None:
    if spec is None or project.searching.active or isinstance(spec.loader, _Loader):
        return spec
    arounds = [around for wants, around in _hooks.watchers if wants(spec.name)]
    if arounds and hasattr(spec.loader, "exec_module"):
        spec.loader = _Loader(spec.loader, arounds)  # type: ignore[assignment]
    return spec


def when_imported(module: ModuleType, then: Callable[[], object]) -> bool:
    """Call `then` at the end of an import that began before there were hooks. False if it has already ended."""
    spec = vars(module).get("__spec__")
    if type(spec) is not ModuleSpec or not getattr(spec, "_initializing", False):
        return False
    _at_end(spec, then)
    return True


class _Ending(ModuleSpec):
    """A spec that calls back when its import ends.

    Unlike a `_Loader`, it puts no frame under the module's code, where a warning would be blamed on it.
    """

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:  # the import system's last step
            super().__setattr__("__class__", ModuleSpec)
            vars(self).pop("_then")()


def _at_end(spec: ModuleSpec, then: Callable[[], object]) -> None:
    vars(spec)["_then"], spec.__class__ = then, _Ending


def is_importing(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
