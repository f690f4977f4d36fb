"""A script as one client of a named cluster."""

import contextlib
import copy
import os
import pickle
import socket
from typing import Any

import cloudpickle

from managers.base import ClusterManager, remade
from workers.client import descriptions
from workers.client.base import WITH_THE_CLUSTER, Reply, State
from workers.client.code import Shipment
from workers.client.deposits import deposit, project_names
from workers.client.output import Output
from workers.client.session import Session
from workers.client.session_driver import SessionDriver
from workers.client.site import Site
from workers.coordinator import descriptors
from workers.errors import LaunchError, WorkersError
from workers.net.blocking import Stream
from workers.protocol import requests
from workers.protocol.bundles import bundle
from workers.protocol.deposits import Brief, Greeting
from workers.protocol.parcel import Parcel
from workers.serialize import by_value
from workers.serialize.streams import Streams
from workers.shipping.sources import sources
from workers.state.manifest import Part

_LAST_WORDS = 5.0


class AttachedDriver(SessionDriver):
    outlives_its_client = True
    always_needs_state = True
    _has_packages = False

    def __init__(self, output: Output, name: str, site: Site, stream: Stream) -> None:
        super().__init__(output)
        self.name, self.site, self._stream = name, site, stream
        lost = (
            f"The connection to the cluster {name!r}{site.place} is lost: it was ended, its coordinator died, or it was"
            " out of reach for its lease. Named work is kept: attach again to go on with it."
        )
        self._session = Session(stream, self, lost)
        by_value.meets_earlier_runs = True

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
        sent = _Remade(manager) if is_far else manager
        if self._has_packages and manager.loopback and not is_far:  # its workers must not see this script's packages
            search_path = None
            if manager.packages is None and not manager.made_with[1].get("python"):
                sent = copy.copy(manager)
                sent.python = None
        included = digests | {"": descriptions.of_payload(pickle.dumps(shipment.package_data()))}
        brief = Brief(
            os.getcwd(), None if is_far else dict(os.environ), (None if is_far else search_path, *script), included
        )
        return bundle(brief, [Parcel([memoryview(cloudpickle.dumps(sent, pickle.HIGHEST_PROTOCOL))]), packages, data])

    def group_opened(self, group: str, manager: ClusterManager) -> None:
        super().group_opened(group, manager)
        if manager.include:
            self._code.shipments[group] = Shipment(manager.include)

    def look(self, work: Streams) -> None:
        if work.outlives_script:
            sources.hold(project_names())
        super().look(work)

    def keep_state(self, key: int, state: State) -> None:
        if isinstance(state, Part):
            deposit(self, state)
        if key != WITH_THE_CLUSTER:  # the cluster keeps those for as long as it needs them
            super().keep_state(key, state)

    def _end_coordinator(self) -> None:
        """Only leaves it, once it has had all that this client has said."""
        with contextlib.suppress(WorkersError):
            self.send(heard := Reply(), requests.Members(frozenset()))
            heard.wait(_LAST_WORDS)
        self.closed = self._session.why_ended = f"This script has detached from the cluster {self.name!r}."
        self._stream.close()
        self.site.close()

    def _let_go_of_sockets(self) -> None:
        descriptors.disown([self._stream.socket.fileno()])


class _Remade:
    def __init__(self, manager: ClusterManager) -> None:
        self._manager = manager

    def __reduce__(self) -> tuple[Any, ...]:
        manager = self._manager
        return remade, (type(manager), *descriptions.arguments_of(manager), manager.group_limits)
