"""Finding a manager's environment on a machine, or having it built there."""

import contextlib
import copy
import hashlib
import json
import pkgutil
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from shlex import quote
from typing import Any, TypeVar

from managers.base import ClusterManager
from managers.launch import ManagerError
from managers.packages import own
from managers.packages.builder import ARCHIVES, LEFT_OUT, NEEDS, PROBLEM, PROGRESS
from managers.packages.stamps import ANSWER
from managers.packages.wanted import Packages, sources_in
from managers.script import (
    NUMBERED_LINES,
    SETUP_FAILED,
    USUAL_PYTHONS,
    checked_lines,
    enter_folder,
    exec_any_python,
    quote_path,
    script_command,
)
from managers.shell import Shell, shell_for
from managers.text import without_credentials

M = TypeVar("M", bound=ClusterManager)

_POLL = 0.05
_LOOK = """\
place="${{XDG_CACHE_HOME:-$HOME/.cache}}/hpc-workers/environments/{key}-$(uname -m)"
echo "$place"
[ -x "$place/bin/python" ] && {{ cat "$place/{left_out}" 2>/dev/null || :; }}"""
_RUN_FIRST_LINE = "-Iuc 'import json, sys; exec(json.loads(sys.stdin.readline()))'"
_NO_PYTHON = 'echo "There is no Python 3.6 or later with which to build it."; exit 1'
# A site's index and proxy are often set in the profile, which a command over SSH does not get.
_AS_AT_LOGIN = 'command -v bash >/dev/null && exec bash -lc \'PATH="$PATH:$0"; exec "$@"\' "$PATH" "$@"; exec "$@"'


@contextlib.contextmanager
def ready(manager: M, notify: Callable[[str], None], is_wanted: Callable[[], bool]) -> Iterator[M]:
    """The manager to launch with. The login stays open for the launch, so that there is only one."""
    if manager.packages is None or manager.builds_on_each_host:
        yield manager
        return
    with contextlib.closing(shell_for(manager)) as shell:
        yield with_environment(manager, shell, notify, is_wanted)


def with_environment(manager: M, shell: Shell, notify: Callable[[str], None], is_wanted: Callable[[], bool]) -> M:
    """A copy of the manager whose `python` is that of its `packages`, on the shell's machine. Raises ManagerError."""
    if manager.packages is None:
        return manager
    if sys.platform == "win32" and not shell.host:
        raise ManagerError("packages= cannot build an environment on Windows. Make one yourself, and pass python=.")
    far_side = _FarSide(manager, shell, notify, is_wanted)
    packages = _as_of_now(manager.packages, far_side)
    key = hashlib.sha256(json.dumps([packages, manager.python]).encode()).hexdigest()[:24]
    look, script = script_command(f"{_exports(manager)}\n{_LOOK.format(key=key, left_out=LEFT_OUT)}")
    if (found := shell.run(look, env=script)).code != 0:
        if not (place := found.stdout.partition("\n")[0]):
            raise ManagerError(f"Could not look for the environment{far_side.where}: {found.describe()}")
        _build(packages, place, far_side)
        found = shell.run(look, env=script)
    place, _, left_out = found.stdout.partition("\n")
    if left_out and (far_side.where, place) not in _told:
        _told.add((far_side.where, place))
        far_side.notify(f"these could not be installed. To try again, delete {place}.\n{left_out.rstrip()}")
    prepared = copy.copy(manager)
    prepared.python = f"{place}/bin/python"
    return prepared


_told: set[tuple[str, str]] = set()
_stamps: weakref.WeakKeyDictionary[ClusterManager, dict[str, dict[str, str]]] = weakref.WeakKeyDictionary()
"""The stamps of each manager's sources, by host.

A manager looks only once on each host, so that its later workers run the same code as its first.
"""


def _exports(manager: ClusterManager) -> str:
    return "\n".join(f"export {name}={quote(value)}" for name, value in manager.env.items())


class _FarSide:
    """Runs the stand-alone programs of `managers.packages` on the machine that builds the environment."""

    def __init__(
        self, manager: ClusterManager, shell: Shell, notify: Callable[[str], None], is_wanted: Callable[[], bool]
    ) -> None:
        self.manager, self._shell, self._notify, self._is_wanted = manager, shell, notify, is_wanted
        self.where = f" on {shell.host}" if shell.host else ""
        self._setup = checked_lines(manager.setup)
        self._said: set[str] = set()

    def notify(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notify(without_credentials(f"packages{self.where}: {text}"))

    def run(self, program: str, task: dict[str, Any], mark: str) -> Any:
        """Run a program, and return the JSON that it printed after `mark`, if any. Raises ManagerError."""
        code, output = self._run(program, task)
        if self._setup and 0 <= code - SETUP_FAILED <= NUMBERED_LINES:  # it may be written for the compute nodes
            self.notify(f"building without `setup`, which fails here: {output.strip().splitlines()[-1]}")
            self._setup = ""
            code, output = self._run(program, task)
        if code:
            reason = output.partition(PROBLEM)[2] or f"The builder ended with code {code}:\n{output[-2000:]}"
            raise ManagerError(f"The environment for packages= could not be built{self.where}. {reason.strip()}")
        return (found := re.search(f"{mark}(.*)", output)) and json.loads(found[1])

    def _run(self, program: str, task: dict[str, Any]) -> tuple[int, str]:
        manager, shell = self.manager, self._shell
        drivers, base = "" if shell.host else quote(sys.executable), quote_path(manager.python or "")
        start = exec_any_python(f"{drivers} {USUAL_PYTHONS} {base}", f"{_RUN_FIRST_LINE} {base}")
        argv, script = script_command(
            "\n".join([enter_folder(None), _exports(manager), self._setup, start, _NO_PYTHON])
        )
        source = (pkgutil.get_data("managers.packages", program) or b"").decode()
        process = shell.start(
            ["/bin/sh", "-c", _AS_AT_LOGIN, "sh", *argv] if shell.host else argv,
            stdin=f"{json.dumps(source)}\n{json.dumps(task)}\n",
            env=script,
        )
        try:
            while self._is_wanted():
                code, output = process.poll(), process.output()
                for line in re.findall(f"{PROGRESS}(.*)\n", output):
                    self.notify(line)
                if code is not None:
                    return code, output
                time.sleep(_POLL)
            raise ManagerError("The environment for packages= was no longer wanted.")
        finally:
            process.stop()


def _as_of_now(packages: Packages, far_side: _FarSide) -> Packages:
    """The packages, with a commit for each git branch and a stamp for each other source that the driver lacks."""
    at_driver = json.loads(packages.files.get(ARCHIVES, "{}"))
    sources = [source for source in sources_in(packages.files) if source not in at_driver]
    if packages.kind != "requirements" or not sources:
        return packages
    if far_side.where not in (by_host := _stamps.setdefault(far_side.manager, {})):
        by_host[far_side.where] = far_side.run("stamps.py", {"sources": sources, "folder": packages.folder}, ANSWER)
    stamps = by_host[far_side.where]
    files = {
        name: re.sub(r"git\+[^\s;]+", lambda source: stamps.get(source[0], source[0]), text)
        for name, text in packages.files.items()
    }
    return packages._replace(files=files | {"stamps.json": json.dumps(stamps)})


def _build(packages: Packages, place: str, far_side: _FarSide) -> None:
    sent: dict[str, tuple[str, str] | None] = {}
    while names := far_side.run("builder.py", {"place": place, "sent": sent, **packages._asdict()}, NEEDS):
        far_side.notify(f"sending your own {', '.join(names)}")
        sent |= {name: own.pack(packages.files, name) for name in names}
