"""A project's compiled modules: a worker loads the driver's build of one, or none."""

import functools
import hashlib
import importlib.util
import os
import platform
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from types import ModuleType

from workers.protocol.parcel import Parcel
from workers.snapshot import cache
from workers.snapshot.project import Location

_MAX_BYTES = 100 << 20
_FIX = "Install the package for the workers' interpreter and, not as editable, for the driver's."
_loaded: dict[str, str] = {}
"""The digest of each file that this process has loaded. The system would not load a later build from the same path."""


def digest(file: str) -> str:
    """The digest of a compiled module's file. Empty for any other file, or one that cannot be read."""
    try:
        status = os.stat(file) if file.endswith((".so", ".pyd")) else None
        return _digest(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status else ""
    except OSError:
        return ""


@functools.lru_cache(1024)
def _digest(file: str, *stamp: int) -> str:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def content(file: str, wanted: str) -> Parcel | str:
    """On the driver: a compiled module's contents, or why it cannot be sent."""
    if digest(file) != wanted:
        return "it has been rebuilt since the script imported it. Start the script again"
    if os.path.getsize(file) > _MAX_BYTES:
        return f"it is over {_MAX_BYTES >> 20} MiB. Copy it to the same path on the workers' machine"
    return Parcel([memoryview(cache.read(file) or b"")])


def find(
    location: Location, wanted: str, own: Iterable[str], fetch: Callable[[], Parcel | str | None]
) -> ModuleSpec | None:
    """On a worker: the spec for one of its `own` files if that is identical, or else for a copy of the driver's."""
    name, base = location.name, (location.file or "").replace("\\", "/").rpartition("/")[2]
    for file in (*own, location.file or ""):
        if digest(file) == wanted == _loaded.setdefault(file, wanted):
            return importlib.util.spec_from_file_location(name, file)
    lacks = f"The worker on {platform.node()} does not have the driver's build of the compiled module {name}"
    if f".{base.partition('.')[2]}" not in EXTENSION_SUFFIXES:
        raise ImportError(f"{lacks}, and {base} is for another platform than {sys.platform}. {_FIX}", name=name)
    sent = bytes(answer.parts[0]) if isinstance(answer := fetch(), Parcel) else b""
    if hashlib.sha256(sent).hexdigest() != wanted:
        why = answer if isinstance(answer, str) else "no script that has it is attached. Name its package in include="
        raise ImportError(f"{lacks}, and {location.file} cannot be sent: {why}.", name=name)
    file = os.path.join(cache.unpack(f"compiled-{wanted[:32]}", {base: sent}), base)
    return importlib.util.spec_from_file_location(name, file, loader=_CompiledLoader(name, file))


class _CompiledLoader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        try:
            return super().create_module(spec)
        except ImportError as error:
            raise ImportError(
                f"The driver's build of the compiled module {self.name} cannot be loaded on {platform.node()}: {error}."
                f" If it needs libraries that lie beside it, name its package in include=. Otherwise: {_FIX}",
                name=self.name,
            ) from None
