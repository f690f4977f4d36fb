"""The command that starts a worker, and what it is given on its standard input.

The input has three parts: one line that any Python can run, which loads the second, a short program with the cookie,
which in turn loads the library from the third.
"""

import binascii
import functools
import importlib.util
import marshal
import os
import sys
import zlib

from managers.base import ClusterManager
from workers.snapshot import cache
from workers.snapshot.cache import Files
from workers.snapshot.project import read_files, walk

# The library and its few dependencies as files, for a Python that has none of them.

_FOR_WORKERS = {
    *("workers", "workers/client", "workers/net", "workers/observe", "workers/protocol", "workers/protocol/requests"),
    *("workers/serialize", "workers/snapshot", "workers/snapshot/entering", "workers/evidence", "workers/api"),
    *("workers/worker", "workers/worker/posix", "workers/worker/windows"),
}
"""The folders that a worker starts with."""


def library_files(*, whole: bool) -> dict[str, Files]:
    """The source files of each package, by package. Paths begin with the package's name.

    Unless `whole`, it is only what a worker needs to join and run calls: the driver serves the rest on demand.
    """
    packages = {name: _sources(name) for name in ("workers", "cloudpickle", "msgpack", "ifaddr")}
    if whole:
        packages["managers"] = _sources("managers")
    else:
        own = packages["workers"].items()
        packages["workers"] = {path: origin for path, origin in own if path.rpartition("/")[0] in _FOR_WORKERS}
    return {name: read_files(origins) for name, origins in packages.items()}


def _sources(package: str) -> dict[str, str]:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return {path: origin for path, origin in walk(os.path.dirname(spec.origin), package) if path.endswith(".py")}


# The command and its input

ARGS = ("-u", "-c", "import sys;exec(sys.stdin.readline());start_worker(sys.argv[1],cookie)")
"""The interpreter's arguments for a worker. The address follows."""
_BYTES_PER_LINE = 747  # as 996 characters
_FIRST_LINE = (
    # The working folder leaves the path before anything is imported, so that no file of the user's can stand in.
    "import os;sys.path[:]=[p for p in sys.path if p and not(os.path.isdir(p) and os.path.samefile(p,os.curdir))];"
    "import binascii,zlib;"
    "take=lambda n:zlib.decompress(binascii.a2b_base64(str().join(sys.stdin.readline() for _ in range(n))));"
    "exec(take({lines}))\n"
)
_PROGRAM = """
def start_worker(address, cookie):
    try:
        workers.start_worker(address, cookie)
    except workers.LaunchError as error:
        sys.exit("hpc-workers: %s" % error)
    os._exit(0)

cookie = {cookie!r}
os.environ["WORKERS_PATIENCE"] = {patience!r}
{find_library}
import gc
gc.disable()  # importing makes no garbage
import workers.worker.start
gc.enable()
"""
_FROM_THE_DRIVERS_FOLDER = """
if {root!r} not in sys.path:
    sys.path.insert(0, {root!r})
"""
# Written for any Python, as its first job is to turn the wrong one away.
_FROM_THE_BUNDLE = """
def provide(bundle):
    import marshal, platform
    if sys.version_info[:2] != {version!r}:
        sys.stderr.write({wrong_python!r} % (platform.python_version(), sys.executable, platform.node()))
        sys.exit({wrong_python_code} + sys.version_info[1] if sys.version_info[0] == 3 else 1)
    packages, cache = marshal.loads(bundle), {{}}
    exec(packages["workers"]["workers/snapshot/cache.py"], cache)
    try:
        cache["provide"](packages)
    except OSError as error:
        sys.exit("hpc-workers on %s: %s" % (platform.node(), error))

provide(take({lines}))
"""
_WRONG_PYTHON = (
    "hpc-workers: the Python versions differ: the driver runs {0}.{1} and the worker %s (%s on %s)."
    " Functions travel as bytecode, so give the workers a Python {0}.{1} with python= or setup=,"
    " or have one built with packages='same'.\n"
)
_WRONG_PYTHON_CODE = 100
"""The exit code of a wrong Python. Its minor version is added, to tell the cause even without the log."""


def new_cookie() -> str:
    return os.urandom(32).hex()


def secret(manager: ClusterManager, cookie: str, connect_timeout: float) -> str:
    # Longer than the coordinator waits, so that it is the coordinator that reports, knowing both directions.
    patience = connect_timeout + 30
    is_this_python = manager.loopback and manager.python == sys.executable and not manager.python_arguments
    return with_library(_PROGRAM, is_this_python=is_this_python, cookie=cookie, patience=str(patience))


def with_library(program: str, *, is_this_python: bool, whole: bool = False, **values: object) -> str:
    """Like `as_input`, for a format string in which `{find_library}` makes `workers` importable."""
    bundle: tuple[str, ...] = ()
    root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    if is_this_python and not cache.is_entry(root):  # what was sent here has its dependencies in other entries
        find_library = _FROM_THE_DRIVERS_FOLDER.format(root=root)
    else:
        bundle = _bundle(whole)
        find_library = _FROM_THE_BUNDLE.format(
            version=sys.version_info[:2],
            wrong_python=_WRONG_PYTHON.format(*sys.version_info),
            wrong_python_code=_WRONG_PYTHON_CODE,
            lines=len(bundle),
        )
    return "".join([as_input(program.format(find_library=find_library, **values)), *bundle])


def as_input(program: str) -> str:
    """The input with which an interpreter that was given `ARGS` runs `program`."""
    lines = _as_lines(program.encode())
    return "".join([_FIRST_LINE.format(lines=len(lines)), *lines])


@functools.cache
def _bundle(whole: bool) -> tuple[str, ...]:
    return _as_lines(marshal.dumps(library_files(whole=whole)))


def _as_lines(data: bytes) -> tuple[str, ...]:
    packed = zlib.compress(data)
    starts = range(0, len(packed), _BYTES_PER_LINE)
    return tuple(binascii.b2a_base64(packed[at : at + _BYTES_PER_LINE]).decode() for at in starts)
