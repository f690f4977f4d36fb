"""With this folder on PYTHONPATH, Python on Linux says that it is on a Mac, and lacks what it would lack there."""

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
from importlib.machinery import PathFinder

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


class _AsOnLinux:
    """What the tests themselves use must load its Linux half too."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        def load(module):
            sys.platform = "linux"
            try:
                type(spec.loader).exec_module(spec.loader, module)
            finally:
                sys.platform = "darwin"

        if spec := name in ("psutil", "threadpoolctl") and PathFinder.find_spec(name):
            spec.loader.exec_module = load
        return spec or None


sys.meta_path.insert(0, _AsOnLinux)
