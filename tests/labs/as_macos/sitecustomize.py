"""With this folder on PYTHONPATH, Python on Linux says that it is on a Mac, and lacks what it would lack there."""

import builtins
import contextlib
import ctypes  # noqa: F401
import fcntl
import os
import select
import selectors
import shutil  # noqa: F401
import signal
import socket
import sys
import sysconfig
import time
import urllib.request  # noqa: F401
import uuid  # noqa: F401

# The modules above have now chosen their Linux halves, which are the only ones that can work here.
sysconfig.get_config_vars()
selectors.DefaultSelector = selectors.PollSelector
sys.platform = "darwin"
signal.signal(signal.SIGIO, signal.SIG_IGN)

LACKING = {
    os: "waitid pidfd_open memfd_create sched_getaffinity sched_setaffinity pipe2 eventfd splice copy_file_range"
    " posix_fallocate posix_fadvise fdatasync",
    select: "epoll",
    socket: "SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK TCP_CORK AF_NETLINK MSG_MORE",
    fcntl: "F_SETSIG F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS",
    signal: "sigtimedwait sigwaitinfo pidfd_send_signal SIGRTMIN SIGRTMAX",
    time: "CLOCK_BOOTTIME",
}
for module, names in LACKING.items():
    for name in names.split():
        with contextlib.suppress(AttributeError):
            delattr(module, name)


def _import(name, *arguments, plain=builtins.__import__, **options):
    """What the tests themselves use must load its Linux half too."""
    if name.partition(".")[0] not in ("psutil", "zmq", "threadpoolctl") or sys.platform == "linux":
        return plain(name, *arguments, **options)
    sys.platform = "linux"
    try:
        return plain(name, *arguments, **options)
    finally:
        sys.platform = "darwin"


builtins.__import__ = _import
