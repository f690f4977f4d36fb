"""Arrays that are windows on something larger: NumPy's memory maps, and views of a PyTorch tensor.

Stored jobs name `open_map` and `Window`: keep them.
"""

import contextlib
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.serialize import by_value

MOST_COPIED = 64 << 20
READ_ONLY_ADVICE = (
    "The memory map {} is read-only in this process, which cannot see that file or is on another host. Return the"
    " values instead of writing them, or give each host its own file."
)


class Window(NamedTuple):
    """An array within a file."""

    path: str
    inode: int
    kernel: str
    """The id of the running kernel.

    Processes under one kernel see each other's writes at once. Others do only through the file system.
    """
    start: int
    size: int
    first: int
    """Where its first element is, from `start`. Not 0 if it runs backwards."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    writable: bool


ask_driver: Callable[[str, int, int, int], Any] | None = None
"""A function that has the driver run `read_for_worker`. It is set in a runner."""
copied: set[str] = set()
"""The files whose maps this process cannot write to."""
_maps: weakref.WeakValueDictionary[tuple[str, int, int, bool], Any] = weakref.WeakValueDictionary()
_inodes: weakref.WeakKeyDictionary[mmap.mmap, int | None] = weakref.WeakKeyDictionary()


def is_in_plain_memory(array: Any) -> bool:
    """A quick test that an array is no window on a file."""
    base = array.base
    while type(base) is type(array):
        base = base.base
    return base is None or type(base) in (bytes, bytearray, memoryview)


def window_of(value: Any) -> Window | None:
    """The window that an array is on. None unless its file is still there, and writes would go to that."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) not in (numpy.ndarray, numpy.memmap) or not value.size:
        return None
    whole = value
    while getattr(whole, "base", None) is not None and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if not isinstance(whole, numpy.memmap) or whole.base is None or not whole.filename or whole.mode == "c":
        return None
    if (inode := _inode(whole)) is None:
        return None
    reaches = [(length - 1) * stride for length, stride in zip(value.shape, value.strides, strict=True)]
    first = -sum(reach for reach in reaches if reach < 0)
    start = whole.offset + _address(value) - _address(whole) - first
    size = sum(map(abs, reaches)) + value.itemsize
    layout = value.shape, value.strides, value.dtype
    return Window(os.fspath(whole.filename), inode, _kernel(), start, size, first, *layout, value.flags.writeable)


def reduce_map(value: Any, window: Window, *, with_copy: bool, as_it_is_now: bool = False) -> Any:
    """Reduce a memory map.

    `with_copy` is for a reader that has no driver to ask for the contents. `as_it_is_now` is for a script that goes on,
    and may write to the map before the call reads it.
    """
    numpy = sys.modules["numpy"]
    if as_it_is_now and window.writable and value.nbytes <= MOST_COPIED:
        return open_copy, (window, type(value), _Contents(numpy.asarray(value)))
    return open_map, (window, type(value), _Contents(numpy.asarray(value)) if with_copy else None)


class _Contents:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._array.__reduce_ex__(protocol)


def open_map(window: Window, kind: type, contents: Any) -> Any:
    import numpy

    def array_in(memory: Any, start: int) -> Any:
        return numpy.ndarray.__new__(kind, window.shape, window.dtype, memory, start + window.first, window.strides)

    if (whole := _mapped(window, flush=contents is None)) is not None:
        array = array_in(whole, window.start)
        if kind is numpy.memmap:
            vars(array).update(vars(whole), offset=window.start + window.first)
        return array
    if contents is None:
        if ask_driver is None:
            raise FileNotFoundError(f"the file of a memory map, {window.path}, is not there")
        contents = array_in(ask_driver(window.path, window.inode, window.start, window.size).parts[0], 0)
    return _read_only(window, kind, contents)


def open_copy(window: Window, kind: type, contents: Any) -> Any:
    """Load a memory map as a private copy. What the call changes in it goes to the file when the call ends."""
    if not (in_file := open_map(window, kind, contents)).flags.writeable:
        return _read_only(window, kind, contents)
    by_value.loading.loaded.map_copies.append(copy := (contents.copy().view(kind), contents, in_file))
    return copy[0]


def write_back(own: Any, before: Any, in_file: Any) -> None:
    raw = f"V{own.itemsize}"  # NaN differs from itself
    if (changed := own.view(raw) != before.view(raw)).any():
        in_file[changed] = own[changed]


def has_open_maps() -> bool:
    return bool(_maps)


def _read_only(window: Window, kind: type, contents: Any) -> Any:
    copied.add(window.path)
    contents.flags.writeable = False
    return contents.view(kind)


def _mapped(window: Window, *, flush: bool) -> Any:
    """A map of the whole file, one for all windows on it: each map takes a descriptor. None if it is out of reach."""
    import numpy

    if window.kernel != _kernel() and window.writable:  # a network file system may lose the writes of several hosts
        copied.add(window.path)
        window = window._replace(writable=False)
    try:
        status = os.stat(window.path)
    except OSError:
        return None
    may = os.access(window.path, os.R_OK | os.W_OK if window.writable else os.R_OK)
    if status.st_ino != window.inode or status.st_size < window.start + window.size or not may:
        return None
    far, key = window.kernel != _kernel(), (window.path, window.inode, status.st_size, window.writable)
    if (whole := _maps.get(key)) is None:
        if far and flush and ask_driver is not None:
            ask_driver(window.path, window.inode, 0, 0)
        whole = _maps[key] = numpy.memmap(window.path, "u1", "r+" if window.writable else "r")
    return whole


def read_for_worker(path: str, inode: int, start: int, size: int) -> memoryview:
    """Read part of a mapped file, in the driver.

    With no size, it writes out what the script has changed, so that another host can see it.
    """
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{path} has been replaced since its memory map was passed to a call")
        if not size:
            with contextlib.suppress(OSError):
                os.fsync(file.fileno())
        file.seek(start)
        return memoryview(file.read(size))


def reduce_view(value: Any) -> Any:
    """Reduce a view without all the storage behind it, which PyTorch and Arrow would pickle.

    NotImplemented unless `value` is a small part of its storage.
    """
    arrow, torch = sys.modules.get("pyarrow"), sys.modules.get("torch")
    if arrow is not None and issubclass(type(value), getattr(arrow, "Array", ())):  # tables are pickled as these
        with contextlib.suppress(arrow.ArrowException):  # not every type can be measured or copied
            if value.get_total_buffer_size() > 1.5 * value.nbytes + 1024:
                return arrow.concat_arrays([value]).__reduce__()
    if torch is None or type(value) is not getattr(torch, "Tensor", None) or value.layout != torch.strided:
        return NotImplemented
    if value.is_nested or value.untyped_storage().nbytes() <= value.numel() * value.element_size():
        return NotImplemented
    compact = value.detach().clone().requires_grad_(value.requires_grad)
    vars(compact).update(vars(value))
    return compact.__reduce_ex__(5)


def reduce_tensor_as_array(value: Any) -> Any:
    """Reduce a tensor to a NumPy array.

    PyTorch's own pickle copies the data twice and holds its address, so it is slow to compare and never equal.
    """
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "nn") or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return NotImplemented
    if (
        value.layout != torch.strided
        or value.is_quantized
        or value.is_nested
        or value.is_meta
        or not value.numel()
        or "numpy" not in sys.modules
    ):
        return NotImplemented
    data = value.detach().resolve_conj().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    layout = value.dtype, tuple(value.shape), str(value.device), value.requires_grad
    return _tensor_from, (type(value), data, *layout), vars(value) or None


def _tensor_from(kind: type, data: Any, dtype: Any, shape: tuple[int, ...], device: str, requires_grad: bool) -> Any:
    import torch  # type: ignore[import-not-found, unused-ignore]

    tensor = torch.from_numpy(data.copy()).view(dtype).reshape(shape).to(device)
    return tensor.requires_grad_(requires_grad) if kind is torch.Tensor else kind(tensor, requires_grad)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _inode(whole: Any) -> int | None:
    """The inode of a memory map's file. None if the name no longer leads to the file that was mapped."""
    try:
        inode = os.stat(whole.filename).st_ino
    except OSError:
        return None
    if whole.base not in _inodes:
        _inodes[whole.base] = None if _is_deleted(_address(whole)) else inode
    return inode if _inodes[whole.base] == inode else None


def _is_deleted(address: int) -> bool:
    """Whether the file that is mapped at this address has been deleted. Only Linux tells."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        deleted = (line.split()[0].split(b"-") for line in maps if line.endswith(b" (deleted)\n"))
        return any(int(low, 16) <= address < int(high, 16) for low, high in deleted)
    return False


@functools.cache
def _kernel() -> str:
    import socket

    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return socket.gethostname()
