"""Finding a manager's environment on a machine, or having it built there."""

import contextlib
import copy
import hashlib
import json
import pkgutil
import re
import sys
import time
from collections.abc import Callable, Iterator
from shlex import join, quote
from typing import TypeVar

from managers.base import ClusterManager
from managers.environments.builder import LEFT_OUT, PROBLEM, PROGRESS
from managers.launch import ManagerError
from managers.script import NUMBERED_LINES, SETUP_FAILED, checked_lines, enter_folder, quote_path, script_command
from managers.shell import Shell, open_shell

M = TypeVar("M", bound=ClusterManager)

_POLL = 0.05
_LOOK = """\
place="${{XDG_CACHE_HOME:-$HOME/.cache}}/hpc-workers/environments/{key}-$(uname -m)"
echo "$place"
[ -x "$place/bin/python" ] && {{ cat "$place/{left_out}" 2>/dev/null || :; }}"""
_START_BUILDER = """\
for _w_python in {pythons}; do
    "$_w_python" -c 'import sys; sys.exit(sys.version_info < (3, 6))' </dev/null >/dev/null 2>&1 &&
        exec "$_w_python" -Iuc 'import json, sys; exec(json.loads(sys.stdin.readline()))' {base}
done
echo "There is no Python 3.6 or later with which to build it."; exit 1"""
# A site's index and proxy are often set in the profile, which a command over SSH does not get.
_AS_AT_LOGIN = 'command -v bash >/dev/null && exec bash -lc \'PATH="$PATH:$0"; exec "$@"\' "$PATH" "$@"; exec "$@"'


@contextlib.contextmanager
def ready(manager: M, notify: Callable[[str], None], is_wanted: Callable[[], bool]) -> Iterator[M]:
    """The manager to launch with. The login stays open for the launch, so that there is only one."""
    if manager.packages is None or manager.builds_on_each_host:
        yield manager
        return
    route = {name: getattr(manager, name, None) for name in ("via", "ssh_config", "ssh_command")}
    shell = open_shell(
        route["via"],
        config=route["ssh_config"],
        ssh_command=route["ssh_command"],
        python=manager.python,
        setup=manager.setup,
    )
    with contextlib.closing(shell):
        yield with_environment(manager, shell, notify, is_wanted)


def with_environment(manager: M, shell: Shell, notify: Callable[[str], None], is_wanted: Callable[[], bool]) -> M:
    """A copy whose `python` is that of its `packages`, on the shell's machine. Raises ManagerError."""
    if manager.packages is None:
        return manager
    where = f" on {shell.host}" if shell.host else ""
    if sys.platform == "win32" and not shell.host:
        raise ManagerError("packages= cannot build an environment on Windows. Make one yourself, and pass python=.")
    key = hashlib.sha256(json.dumps([manager.packages, manager.python]).encode()).hexdigest()[:24]
    look, script = script_command(f"{_exports(manager)}\n{_LOOK.format(key=key, left_out=LEFT_OUT)}")
    if (found := shell.run(look, env=script)).code != 0:
        if not (place := found.stdout.partition("\n")[0]):
            raise ManagerError(f"Could not look for the environment{where}: {found.describe()}")
        _build(manager, shell, place, lambda text: notify(f"packages{where}: {text}"), is_wanted)
        found = shell.run(look, env=script)
    place, _, left_out = found.stdout.partition("\n")
    if left_out and (where, place) not in _told:
        _told.add((where, place))
        notify(f"packages{where}: these could not be installed. To try again, delete {place}.\n{left_out.rstrip()}")
    prepared = copy.copy(manager)
    prepared.python = f"{place}/bin/python"
    return prepared


_told: set[tuple[str, str]] = set()


def _exports(manager: ClusterManager) -> str:
    return "\n".join(f"export {name}={quote(value)}" for name, value in manager.env.items())


def _build(
    manager: ClusterManager, shell: Shell, place: str, notify: Callable[[str], None], is_wanted: Callable[[], bool]
) -> None:
    code, output = _run_builder(manager, shell, place, checked_lines(manager.setup), notify, is_wanted)
    if manager.setup and 0 <= code - SETUP_FAILED <= NUMBERED_LINES:  # it may be written for the compute nodes
        notify(f"building without `setup`, which fails here: {output.strip().splitlines()[-1]}")
        code, output = _run_builder(manager, shell, place, "", notify, is_wanted)
    if code:
        reason = output.partition(PROBLEM)[2] or f"The builder ended with code {code}:\n{output[-2000:]}"
        where = f" on {shell.host}" if shell.host else ""
        raise ManagerError(f"The environment for packages= could not be built{where}. {reason.strip()}")


def _run_builder(
    manager: ClusterManager,
    shell: Shell,
    place: str,
    setup: str,
    notify: Callable[[str], None],
    is_wanted: Callable[[], bool],
) -> tuple[int, str]:
    assert manager.packages is not None
    pythons = [*([] if shell.host else [sys.executable]), "python3", "python", "/usr/libexec/platform-python"]
    base = quote_path(manager.python or "")
    start = _START_BUILDER.format(pythons=f"{join(pythons)} {base}", base=base)
    argv, script = script_command("\n".join([enter_folder(None), _exports(manager), setup, start]))
    source = (pkgutil.get_data(__package__, "builder.py") or b"").decode()
    task = {"place": place, **manager.packages._asdict()}
    process = shell.start(
        ["/bin/sh", "-c", _AS_AT_LOGIN, "sh", *argv] if shell.host else argv,
        stdin=f"{json.dumps(source)}\n{json.dumps(task)}\n",
        env=script,
    )
    shown = 0
    try:
        while is_wanted():
            code, output = process.poll(), process.output()
            lines = re.findall(f"{PROGRESS}(.*)\n", output)
            for line in lines[shown:]:
                notify(line)
            shown = len(lines)
            if code is not None:
                return code, output
            time.sleep(_POLL)
        raise ManagerError("The environment for packages= was no longer wanted.")
    finally:
        process.stop()
