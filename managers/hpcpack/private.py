"""A folder that only this user can open. Before Python 3.11.10 and 3.12.4, `mkdir` ignores its mode on Windows."""

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
from ctypes import byref, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, LPWSTR

_TOKEN_QUERY, _TOKEN_USER, _SDDL_REVISION = 0x8, 1, 1
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)


class _Attributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", LPVOID), ("inherit", BOOL))


def make_private_folder(path: str) -> None:
    """Make a folder that inherits no rights, and whose contents inherit its own. Raises OSError, also if it exists."""
    descriptor, rights = LPVOID(), f"D:P(A;OICI;FA;;;{_user_sid()})"
    parse = _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    _check(parse(rights, _SDDL_REVISION, byref(descriptor), None))
    try:
        _check(_kernel32.CreateDirectoryW(path, byref(_Attributes(sizeof(_Attributes), descriptor, False))))
    finally:
        _kernel32.LocalFree(descriptor)


def _user_sid() -> str | None:
    token, user, text = HANDLE(), (LPVOID * 32)(), LPWSTR()
    _check(_advapi32.OpenProcessToken(HANDLE(_winapi.GetCurrentProcess()), _TOKEN_QUERY, byref(token)))
    try:
        _check(_advapi32.GetTokenInformation(token, _TOKEN_USER, user, sizeof(user), byref(DWORD())))
        _check(_advapi32.ConvertSidToStringSidW(LPVOID(user[0]), byref(text)))
        return text.value
    finally:
        _kernel32.LocalFree(text)
        _kernel32.CloseHandle(token)


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
