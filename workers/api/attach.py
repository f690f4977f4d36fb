"""attach: a cluster that outlives the script."""

import contextlib
import sys
from collections.abc import Sequence

from managers.base import PathLike
from managers.packages.wanted import Wanted
from workers import cluster_folder
from workers.api import cluster, exiting
from workers.client.base import Client, current
from workers.client.options import Duration, seconds, with_hints
from workers.driver.output import Output
from workers.errors import WorkersError
from workers.named.driver import AttachedDriver
from workers.named.server import start
from workers.named.site import DEFAULT_LEASE, Site, SiteLogin
from workers.observe.notices import notify
from workers.protocol import requests
from workers.worker import running

_ATTEMPTS = 3
_drivers: dict[tuple[str, str], AttachedDriver] = {}
"""The drivers of earlier `attach` calls.

A cell that runs again keeps its futures and handles, and shows nothing twice.
"""


class _Unchanged(str):
    """The default lease: a cluster that already runs keeps its own, and a new one gets this."""


_AN_HOUR = _Unchanged("1h")


@with_hints
def attach(
    name: str,
    *,
    via: str | None = None,
    lease: Duration = _AN_HOUR,
    ssh_config: PathLike | None = None,
    ssh_command: str | Sequence[str] | None = None,
    echo: bool = True,
    python: PathLike | None = None,
    setup: str | Sequence[str] = (),
    packages: Wanted | None = None,
) -> cluster.Cluster:
    """Open the cluster of this name, starting it if there is none, and make it the current one.

    The end of a `with` block or of the script only detaches: workers, named maps and `saved` go on. `close()` ends it.

    Args:
        via: the SSH host on which the cluster lives, and runs its managers. By default this machine.
        lease: how long it keeps its workers with no client and no named work, and they wait for a lost coordinator.
        ssh_config: the ssh_config file for `via`.
        ssh_command: the ssh program to use for `via`.
        echo: show the workers' output as it comes.
        python: the interpreter for its coordinator. By default one of this minor version is looked for.
        setup: shell lines to run before that.
        packages: as for a manager: build an environment there for its coordinator. Workers then use it by default.
            A cluster that runs with other packages is refused.

    Raises:
        WorkersError: it cannot be reached or started, is another user's, or runs another version.
        TypeError, ValueError: an argument makes no sense.

    Starting and joining:
        - Without `via`, this machine must not be Windows.
        - `python` and `setup` matter only when a coordinator has to be started. A later `attach` changes the lease
          only if it gives one.
        - A rebuilt wheel or a moved git branch counts as other packages. Leave `packages` out to join the cluster as
          it is.
        - A group keeps the installed packages that its `include=` first named. `add_workers` refuses to return it to a
          script that has others.
        - `via` may land on another login node than last time, so the login nodes must be able to reach each other. If
          they cannot, the error names the node to use.
        - A script whose SSH login breaks tries to log in again for as long as the lease. After that its calls raise
          WorkersError.

    A call to id 1 runs in the script that its work belongs to:
        - For a named map or a saved call, that is the script that last called its `pmap` or saved it. If that script
          has left or does not answer, it is one that has read the work from `saved`. With none, the call waits.
        - For a saved handle, it is the script that made it, or else one that waits in `get()`.
        - For a replayed `everywhere`, it is the script that attached last.
        - For any other call, it is the script that made it. If that script has left, the call to id 1 raises
          WorkerLost.
        - If the script leaves in the middle of such a call, the item gets a WorkerLost.
        - Workers that wait for a suspended or absent script run nothing else. The other scripts are told within
          seconds.

    The end of the lease:
        - Work does not count as running while it waits, without a timeout, for a script, for a channel that no running
          call can serve, or for other such work. It does count while another of its threads uses CPU.
        - A saved call that still waits fails with WorkerLost.
        - A kept value is lost if it cannot be pickled, or if its worker has not handed it over after another lease.
          `close()` and `workers stop` wait a minute for that.

    On a full disk, new named work is refused, and a running map holds its results until there is room. At the end of
    the lease, the coordinator also waits for room for what `saved` holds. `workers stop` gives up what cannot be
    written.
    """
    if running.process_call is not None and current().my_id != 1:
        raise WorkersError("Only a script can attach to a cluster, and this is a worker.")
    if via is None and (ssh_config or ssh_command):
        raise ValueError("ssh_config and ssh_command say how to reach via=, which is not given.")
    name, wanted = cluster_folder.checked_name(name), seconds("lease", lease, zero=False)
    lines = (setup,) if isinstance(setup, str) else tuple(setup)
    login = SiteLogin(via, ssh_config, ssh_command, None if python is None else str(python), lines, packages)
    return _Attached(name, login, None if lease is _AN_HOUR else wanted, echo)


class _Attached(cluster.Cluster):
    _driver: AttachedDriver
    _has_closed = False

    def __init__(self, name: str, login: SiteLogin, lease: float | None, echo: bool) -> None:
        self._name, self._login, key = name, login, (name, repr(login[:3]))
        earlier = _drivers.get(key)
        self._is_first = earlier is None or not earlier.is_connected
        if earlier is not None and self._is_first:
            cluster.close_driver(earlier)
        if earlier is None or self._is_first:
            self._driver = _drivers[key] = _connect(name, login, lease, echo)
            cluster.open_drivers.append(self._driver)
        else:
            self._driver = earlier
            if login.packages is not None:
                earlier.site.check_packages(earlier.site.call("look", name), login)
            earlier.set_lease(lease)
        super().__enter__()

    def __enter__(self) -> cluster.Cluster:
        return self if self._driver in current.stack[-1:] else super().__enter__()

    def __exit__(self, *_: object) -> None:
        if self._is_first:
            cluster.close_driver(self._driver)
        else:  # whoever attached first still needs it
            current.stack[:] = _without_last(current.stack, self._driver)
            current.blocks.set(tuple(_without_last(current.blocks.get(), self._driver)))

    def close(self) -> None:
        """End the cluster, for all its clients. The results of named work stay on disk."""
        has_ended = self._driver.is_disowned
        if sys.exception() is None:
            exiting._wait_for_remote_do(self._driver, None)
        with contextlib.suppress(WorkersError):
            self._driver.ask(requests.Shutdown())
            has_ended = True
        cluster.close_driver(self._driver)
        if not has_ended and not self._has_closed:
            with contextlib.closing(Site(self._login)) as site:
                for command in site.call("stop", self._name):
                    notify(f"a job may be left, since this failed: {command}")
        self._has_closed = True

    def __repr__(self) -> str:
        return f"<Cluster {self._name!r}{f' via {self._login.via}' if self._login.via else ''}>"


def _without_last(clients: Sequence[Client], client: Client) -> list[Client]:
    last = max((at for at, one in enumerate(clients) if one is client), default=None)
    return [one for at, one in enumerate(clients) if at != last]


def _connect(name: str, login: SiteLogin, lease: float | None, echo: bool, attempts: int = _ATTEMPTS) -> AttachedDriver:
    if login.via is not None:  # for ssh, and the threads that serve it
        start.require_threads(2 * start.FOR_A_SCRIPT, "Attaching over SSH")
    with contextlib.ExitStack() as unless_attached:
        site = unless_attached.enter_context(contextlib.closing(Site(login, lease or DEFAULT_LEASE)))
        stream = site.connect(name, lease)
        driver = unless_attached.enter_context(
            contextlib.closing(AttachedDriver(Output(echo, None), name, site, stream))
        )
        try:
            driver.attach(lease)
        except WorkersError:  # its lease ran out, or it was killed, at this very moment
            if attempts == 1:
                raise
            return _connect(name, login, lease, echo, attempts - 1)
        unless_attached.pop_all()
    driver.after_output()
    return driver
