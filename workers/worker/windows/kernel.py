"""The calls into Windows that the standard library does not offer: job objects, events, and facts about processes."""

import sys

assert sys.platform == "win32"

import _winapi
import contextlib
import ctypes
import subprocess
from collections.abc import Iterator
from ctypes import c_size_t, c_uint64, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, UINT
from typing import Any

_KILL_ON_CLOSE, _ALLOW_BREAKAWAY = 0x2000, 0x800
_ACCOUNTING, _MEMBER_LIST, _EXTENDED_LIMITS = 1, 3, 9
_MAX_MEMBERS = 8192
_TERMINATE_AND_QUERY = 0x1 | 0x1000
_SET_QUOTA = 0x100
_NO_ERROR_WINDOWS = 0x1 | 0x2 | 0x8000
_TICKS_PER_SECOND = 1e7

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _checked(result: Any, *_: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, _checked
    return function


_create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPVOID)
_configure_job = _function("SetInformationJobObject", BOOL, HANDLE, UINT, LPVOID, DWORD)
_query_job = _function("QueryInformationJobObject", BOOL, HANDLE, UINT, LPVOID, DWORD, LPVOID)
_assign_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_terminate_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)
_create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPVOID)
_process_times = _function("GetProcessTimes", BOOL, HANDLE, LPVOID, LPVOID, LPVOID, LPVOID)
_process_memory = _function("K32GetProcessMemoryInfo", BOOL, HANDLE, LPVOID, DWORD)
_query_process = ctypes.WinDLL("ntdll").NtQueryInformationProcess
_query_process.argtypes = HANDLE, UINT, LPVOID, DWORD, LPVOID
set_event = _function("SetEvent", BOOL, HANDLE)


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", c_uint64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("transfers", c_uint64 * 6), ("memory", c_size_t * 4))


class _Members(ctypes.Structure):
    _fields_ = (("assigned", DWORD), ("listed", DWORD), ("pids", c_size_t * _MAX_MEMBERS))


class _Memory(ctypes.Structure):
    _fields_ = (("size", DWORD), ("faults", DWORD), ("peak", c_size_t), ("now", c_size_t), ("others", c_size_t * 6))


class JobObject:
    """A job object: processes and all that they start. They are killed when its owner ends, however that happens.

    Only a child started with CREATE_BREAKAWAY_FROM_JOB escapes.
    """

    def __init__(self) -> None:
        self._handle: int = _create_job(None, None)
        limits = _Limits(_BasicLimits(flags=_KILL_ON_CLOSE | _ALLOW_BREAKAWAY))
        _configure_job(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), sizeof(limits))

    def add(self, pid: int) -> None:
        with open_process(pid, _SET_QUOTA) as process:
            _assign_to_job(self._handle, process)

    def members(self) -> list[int]:
        members = _Members()
        _query_job(self._handle, _MEMBER_LIST, ctypes.byref(members), sizeof(members), None)
        return list(members.pids[: members.listed])

    def cpu_seconds(self) -> float:
        accounting = (c_uint64 * 6)()
        _query_job(self._handle, _ACCOUNTING, accounting, sizeof(accounting), None)
        return float(accounting[0] + accounting[1]) / _TICKS_PER_SECOND

    def kill(self) -> None:
        if self._handle:
            _terminate_job(self._handle, 1)
            _winapi.CloseHandle(self._handle)
            self._handle = 0


@contextlib.contextmanager
def open_process(pid: int, more_rights: int = 0) -> Iterator[int]:
    handle = _winapi.OpenProcess(_TERMINATE_AND_QUERY | more_rights, False, pid)
    try:
        yield handle
    finally:
        _winapi.CloseHandle(handle)


def handle_of(child: "subprocess.Popen[bytes]") -> int:
    """The child's process handle. Unlike its id, this still means the process after it has ended."""
    return int(child._handle)  # type: ignore[attr-defined]


def new_event() -> int:
    """A new event, of which each `set_event` releases one wait."""
    return int(_create_event(None, False, False, None))


def age_of(process: int) -> float:
    created, unused, now = c_uint64(), c_uint64(), c_uint64()
    _process_times(process, ctypes.byref(created), *[ctypes.byref(unused)] * 3)
    _kernel32.GetSystemTimeAsFileTime(ctypes.byref(now))
    return (now.value - created.value) / _TICKS_PER_SECOND


def parent_of(process: int) -> int:
    """The id of the process's parent, or 0 if unknown."""
    basics = (c_size_t * 6)()
    _query_process(process, 0, basics, sizeof(basics), None)
    return int(basics[5])


def peak_memory_of(process: int) -> int:
    """The process's peak working set in bytes, or 0 if unknown."""
    return int(_memory(process).peak)


def memory_of(process: int) -> int:
    """The process's working set in bytes, or 0 if unknown."""
    return int(_memory(process).now)


def _memory(process: int) -> _Memory:
    memory = _Memory(sizeof(_Memory))
    with contextlib.suppress(OSError):
        _process_memory(process, ctypes.byref(memory), sizeof(memory))
    return memory


def crash_without_a_window() -> None:
    """Turn off error dialogs, which keep a crashed process alive until somebody clicks. Children inherit this."""
    _kernel32.SetErrorMode(_NO_ERROR_WINDOWS)
