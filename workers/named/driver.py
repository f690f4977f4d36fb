"""A script as one client of a named cluster."""

import contextlib
import copy
import os
import pickle
import select
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import cloudpickle

from managers.base import ROUTE_OPTIONS, ClusterManager, remade
from workers.client.base import WITH_THE_CLUSTER, Client, Reply, Snapshot
from workers.client.session import ServiceLane
from workers.coordinator import descriptors
from workers.cpython import is_held_by_this_thread
from workers.driver import descriptions
from workers.driver.code import Shipment
from workers.driver.driver import SessionDriver
from workers.driver.output import Output
from workers.errors import LaunchError, WorkersError
from workers.named.site import Site
from workers.net.blocking import BlockingStream
from workers.protocol import messages, requests
from workers.protocol.bundles import bundle
from workers.protocol.codec import Encoder, Message
from workers.protocol.named import Greeting, LaunchConfig
from workers.protocol.parcel import Parcel
from workers.serialize import by_value, travelling
from workers.serialize.streams import Streams
from workers.signal_handlers import undisturbed
from workers.snapshot.manifest import Part
from workers.snapshot.taking.include import project_files
from workers.snapshot.taking.sources import sources

# Leaving snapshots with a named cluster, for the work that goes on when the script has gone.


def deposit(client: Client, snapshot: Part) -> None:
    """Leave a snapshot with the cluster. Only the parts that it lacks are sent."""
    parts = {part.number: part for part in snapshot.with_all_it_needs()}
    needs = [(number, [one.number for one in part.refers_to]) for number, part in parts.items()]
    if missing := client.ask(requests.Deposit(needs, [])):
        client.ask(requests.Deposit(needs, [(number, parts[number].payload) for number in missing]))


def project_names() -> Iterator[str]:
    """The names of all the project's modules. A worker may import one at night that the script never has."""

    try:
        files = project_files().packages
    except ValueError:  # too much to send. The script's own imports are, and any other fails by name
        return
    script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "")
    for path in (path for path, origin in files.items() if origin != script):
        *packages, file = path.split("/")
        steps = packages if file == "__init__.py" else [*packages, file.partition(".")[0]]
        yield from (".".join(steps[: count + 1]) for count in range(len(steps)))


# A caller that is about to wait writes its own call, which spares it two switches between threads.

_WRITTEN_BY_THE_CALLER = 16 << 10
"""The most bytes that a caller writes itself. A socket with any room takes these at once, so Ctrl-C need not wait."""


class _LocalLane(ServiceLane):
    """A lane on which callers may write. It has no TLS, where an exception before sending would ruin the stream."""

    def __init__(self, stream: BlockingStream, client: Client, why_ended: str) -> None:
        self._writing = threading.RLock()
        self._unwritten: list[None] = []
        """An entry for each message that the writing thread has yet to write. No call may overtake those."""
        self._writable = select.poll()
        self._writable.register(stream.socket, select.POLLOUT)
        super().__init__(stream, client, why_ended)
        self._callers_encoder = Encoder(self.ledger)

    def _post(self, message: Message | None) -> None:
        if message and message[0] == messages.ASK and type(message[3]) is requests.Submit:
            spec = message[3].spec
            size = len(spec.function) + len(spec.arguments) + len(spec.checkpoint or b"")
            is_lone = spec.awaited and not spec.items
            if is_lone and size < _WRITTEN_BY_THE_CALLER and undisturbed(self._write_here, message):
                return
        self._unwritten.append(None)
        super()._post(message)

    def _write_here(self, message: Message) -> bool:
        try:
            is_free = self._writing.acquire(blocking=False) and not self._unwritten and self._writable.poll(0)
            return bool(is_free) and self._send(self._callers_encoder, message)
        finally:
            if is_held_by_this_thread(self._writing):
                self._writing.release()

    def _write(self) -> None:
        encoder, is_open = Encoder(self.ledger), True
        while is_open:
            message = self._outbox.get()
            with self._writing:
                self._unwritten.pop()
                is_open = self._send(encoder, message)
            del message  # its arguments must not live until the next one


# The driver

_LAST_WORDS = 5.0
_RECENT_SNAPSHOTS = 256


class AttachedDriver(SessionDriver):
    outlives_its_client = True
    always_needs_state = True
    _has_packages = False

    def __init__(self, output: Output, name: str, site: Site, stream: BlockingStream) -> None:
        super().__init__(output)
        self.name, self.site, self._stream = name, site, stream
        lost = (
            f"The connection to the cluster {name!r}{site.place} is lost: it was ended, its coordinator died, or it was"
            " out of reach for its lease. Named work is kept: attach again to go on with it."
        )
        lane = _LocalLane if sys.platform == "linux" and not stream.is_secure else ServiceLane
        self._session = lane(stream, self, lost)
        by_value.meets_earlier_runs = True
        self._files: dict[tuple[int, bool], dict[str, Any]] = {}
        """The tickets of the inputs that were sent with a snapshot, for work that outlives the script or for other."""

    @property
    def is_connected(self) -> bool:
        return not self.closed and not self._session.has_ended

    def attach(self, lease: float | None) -> None:
        greeting = self.set_lease(lease)
        self.has_had_workers |= greeting.has_had_workers
        self._has_packages = greeting.has_packages
        sources.follow()
        sources.hold(project_names())

    def set_lease(self, lease: float | None) -> Greeting:
        greeting = Greeting(*self.ask(requests.Attach(lease, f"process {os.getpid()} on {socket.gethostname()}")))
        self.site.hold_on_for(greeting.lease)
        return greeting

    def manager_to_send(self, manager: ClusterManager) -> Any:
        if manager.open_ended:
            raise LaunchError(
                f"{manager!r} waits for workers in the script's own process, so a named cluster cannot use it."
            )
        try:
            packages, data, digests = (shipment := Shipment(manager.include)).contents()
        except (OSError, ValueError) as error:
            raise LaunchError(f"Could not start the workers of {manager!r}: {error}") from None
        is_far = self.site.login.via is not None
        search_path, *script = self.answer(requests.DescribeScript(""))
        # Its attributes hold this machine's interpreter, folders and CPUs, so on another it is made again.
        sent = _Remade(manager, self.site.login.via) if is_far else manager
        if self._has_packages and manager.loopback and not is_far:  # its workers must not see this script's packages
            search_path = None
            if manager.packages is None and not manager.made_with[1].get("python"):
                sent = copy.copy(manager)
                sent.python = None
        included = digests | {"": descriptions.of_payload(pickle.dumps(shipment.package_data()))}
        config = LaunchConfig(
            os.getcwd(), None if is_far else dict(os.environ), (None if is_far else search_path, *script), included
        )
        return bundle(config, [Parcel([memoryview(cloudpickle.dumps(sent, pickle.HIGHEST_PROTOCOL))]), packages, data])

    def group_opened(self, group: str, manager: ClusterManager) -> None:
        super().group_opened(group, manager)
        if manager.include:
            self._code.shipments[group] = Shipment(manager.include)

    def look(self, work: Streams) -> None:
        if work.outlives_script:
            sources.hold(project_names())
        super().look(work)

    def state(self, work: Streams) -> Snapshot:
        state = super().state(work)
        if work.files or work.outlives_script:
            self._files.setdefault((state.number, work.outlives_script), {}).update(work.files)
            for old in list(self._files)[:-_RECENT_SNAPSHOTS]:
                self._files.pop(old, None)
        return state

    def keep_state(self, key: int, state: Snapshot) -> None:
        if isinstance(state, Part):
            deposit(self, state)
            own = self._files.pop((state.number, True), None)
            tickets = [*(self._files.pop((state.number, False), {}) if own is None else own).values()]
            if tickets := [*tickets, *travelling.outside_calls.values()]:
                self.ask(requests.DepositFiles(state.number, [(one.id, one.size, one.origin) for one in tickets]))
        if key != WITH_THE_CLUSTER:  # the cluster keeps those for as long as it needs them
            super().keep_state(key, state)

    def _end_coordinator(self) -> None:
        """Leave the coordinator running, and detach once it has had all that this client has said."""
        with contextlib.suppress(WorkersError):
            self.send(heard := Reply(), requests.Members(frozenset()))
            heard.wait(_LAST_WORDS)
        self.closed = self._session.why_ended = f"This script has detached from the cluster {self.name!r}."
        self._stream.close()
        self.site.close()

    def _let_go_of_sockets(self) -> None:
        descriptors.disown([self._stream.socket.fileno()])


class _Remade:
    def __init__(self, manager: ClusterManager, destination: str | None) -> None:
        self._manager, self._destination = manager, destination

    def __reduce__(self) -> tuple[Any, ...]:
        manager = self._manager
        args, options = descriptions.arguments_of(manager)
        if options.get("via") == self._destination:  # it is there already, and the login's files are not
            options = {name: value for name, value in options.items() if name not in ROUTE_OPTIONS}
        return remade, (type(manager), args, options, manager.group_limits)
