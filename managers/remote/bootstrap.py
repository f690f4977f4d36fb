"""What is typed into a new login to turn it into a relay, or into a bridge to one.

The login shell, which may be tcsh or fish, sees only `COMMAND`. The rest goes to `sh` on its standard input.
"""

import functools
import json
import pkgutil
import shlex
from collections.abc import Sequence

from managers.script import USUAL_PYTHONS, exec_any_python, quote_path

COMMAND = "exec /bin/sh"
MARKER = b"workers-relay-listens\n"
"""The line that says that the far Python is ready for `program()`. What comes before it is from startup files."""
NO_PYTHON = "workers: found no Python 3.6 or later"

_PACKAGE = "managers.remote.relay"
_MODULES = ("resumable", "mux", "commands", "network", "channel", "door", "uplink", "bridge", "main")
_LOADER = f"import sys;print({MARKER.decode().strip()!r},flush=True);exec(sys.stdin.buffer.readline())"
_GIVE_UP = f"echo {shlex.quote(NO_PYTHON)} >&2; exit 127"


def script(python: str | None, setup: Sequence[str]) -> bytes:
    """A script that starts the first Python that will do; failing that, it runs `setup` and tries `python` too."""
    named, load = quote_path(python) if python else "", f"-ISc {shlex.quote(_LOADER)}"
    # One compound command, so that the shell has read all of it before Python takes over the input.
    return f"""{{
{exec_any_python(f"{USUAL_PYTHONS} {named}", load)}
eval {shlex.quote(chr(10).join(setup))} </dev/null
{exec_any_python(f"{named} {USUAL_PYTHONS}", load)}
{_GIVE_UP}
}}
""".encode()


def any_python(python: str | None = None, program: str | None = None) -> list[str]:
    """A command that runs `program`, or its input, in a Python like the relay's. The login must have its relay."""
    named = quote_path(python) if python else ""
    candidates = f'{USUAL_PYTHONS} {named} "/proc/$PPID/exe"'  # the last is the relay's own
    arguments = "-IS -" if program is None else f"-ISc {shlex.quote(program)}"
    return ["/bin/sh", "-c", f"{exec_any_python(candidates, arguments)}; {_GIVE_UP}"]


def program(module: str, **arguments: object) -> bytes:
    """One line of Python that holds the relay's modules, and calls `main` of one of them."""
    source = f"{_loading_modules()}package.{module}.main(**{arguments!r})"
    return f"exec({json.dumps(source)})\n".encode()


@functools.cache
def _loading_modules() -> str:
    sources = [(name, (pkgutil.get_data(_PACKAGE, f"{name}.py") or b"").decode()) for name in _MODULES]
    return f"""
import types
package = sys.modules[{_PACKAGE!r}] = types.ModuleType({_PACKAGE!r})
for name, source in {sources!r}:
    module = sys.modules[package.__name__ + "." + name] = types.ModuleType(package.__name__ + "." + name)
    setattr(package, name, module)
    exec(compile(source, name + ".py", "exec"), vars(module))
"""
