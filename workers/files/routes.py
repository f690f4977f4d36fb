"""How the process that runs a call gets its inputs and hands its outputs over: through a coordinator, or a store."""

import collections
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from workers.client import transfers
from workers.client.base import Client, current
from workers.client.host_copy import HostCopy
from workers.client.state import values_of
from workers.errors import WorkersError
from workers.files import inbox, outbox, sending, trees
from workers.files.outbox import Delivery
from workers.files.sending import Ticket
from workers.files.trees import Tree, Unpacker
from workers.observe import reports
from workers.observe.notices import notify
from workers.observe.text import size
from workers.protocol import requests
from workers.protocol.parcel import Parcel, Ref
from workers.protocol.relaying import pickled
from workers.protocol.transfers import LARGE, Content
from workers.serialize import pickling
from workers.worker import running

_SENT_ALONG = 256 << 10
_MOST_SERVED = 64
_EXPLAINED_AFTER = 10.0

outer_folders: list[str] = []
"""The working folders that items have left for their own, the first one first."""


def working_folder() -> str:
    """The working folder that stands for the script's."""
    return outer_folders[0] if outer_folders else os.getcwd()


def host() -> str:
    return socket.gethostname()


class Outgoing(NamedTuple):
    delivery: Delivery
    tree: Tree
    may_be_seen: bool = False
    """Whether the caller can probably take it from where it is."""


class _CannotWrite(Exception):
    """Wraps the OSError of a failed write, which a transfer would take for the network's."""


class _Arriving(Content):
    def __init__(self, root: str, total: int, name: str, tell: Callable[[str], object]) -> None:
        super().__init__(())
        self.size, self.unpacker = total, Unpacker(root)
        self._name, self._tell, self._began = name, tell, time.monotonic()

    def read(self, start: int, end: int) -> list[memoryview]:
        if len(data := self.unpacker.read(start, end)) != end - start:
            raise OSError("the copy has been changed")
        return [memoryview(data)]

    def append(self, data: memoryview) -> None:
        try:
            self.unpacker.write(self.filled, data)
        except OSError as error:
            raise _CannotWrite(error) from None
        self.grow_to(self.filled + len(data))
        if self._began and (spent := time.monotonic() - self._began) > _EXPLAINED_AFTER and not self.is_whole:
            self._began, left = 0, spent * (self.size / self.filled - 1)
            self._tell(f"{self._name} ({size(self.size)}) is being copied to {host()}. About {left:.0f} s are left.")

    @contextlib.contextmanager
    def pulling(self, client: Client, ref: Ref) -> Iterator[None]:
        """Resume a transfer, and clean up after the block.

        The listing shows how much an earlier attempt has written.
        """
        try:
            while os.path.lexists(self.unpacker.root) and not self.unpacker.has_listing:
                self.append(client.ask(requests.FetchPiece(ref, self.filled, self.filled + _SENT_ALONG)).parts[0])
            self.grow_to(self.unpacker.filled)
            yield
        except _CannotWrite as error:
            raise error.args[0] from None
        finally:
            self.unpacker.close()
            if not self.is_whole:
                self.abandon()


class ThroughTheCoordinator:
    def __init__(self) -> None:
        self._served: collections.OrderedDict[int, Ref] = collections.OrderedDict()
        """What other hosts may take from this one."""

    def fetch(self, ticket: Ticket, root: str) -> None:
        client = _client()
        ref = client.ask(requests.OpenFiles(ticket.id, ticket.holder))
        content = _Arriving(root, ticket.size, ticket.given, lambda text: reports.notice(ticket.id, text))
        with content.pulling(client, ref):
            self._take(client, ref, content)

    def deliver(self, outputs: Sequence[Outgoing]) -> list[Exception | None]:
        with contextlib.ExitStack() as lent:
            sent = []
            for delivery, tree, may_be_seen in outputs:
                lent.enter_context(sending.lending(delivery.token, tree))
                stream = None
                if tree.size <= _SENT_ALONG and not may_be_seen:
                    with contextlib.suppress(OSError, WorkersError):  # the receiver will ask, and be told
                        stream = Parcel([memoryview(tree.read(0, tree.size))])
                sent.append((delivery, stream))
            return [error and pickling.loads(error) for error in _client().ask(requests.Deliver(sent))]

    def _take(self, client: Client, ref: Ref, content: _Arriving) -> None:
        if content.size < LARGE:
            transfers.from_coordinator(client, ref, content)
            return
        self._served[ref.key] = ref
        values_of(client).note_host_copy(ref.key, HostCopy(content, None, Parcel(())))
        if len(self._served) > _MOST_SERVED:
            values_of(client).note_host_copy(self._served.popitem(last=False)[0], None)
        try:
            transfers.take_shared(client, ref, content)
        finally:
            client.tell(requests.NoteCopy(ref, None, content.is_whole))


class ThroughAStore:
    """The route of a detached job's files: through the store's folders for inputs and outputs."""

    def __init__(self, inputs: str, outputs: str) -> None:
        self._inputs, self._outputs = inputs, outputs

    def fetch(self, ticket: Ticket, root: str) -> None:
        if not os.path.exists(stored := os.path.join(self._inputs, ticket.id)):
            raise WorkersError(
                f"File({ticket.given!r}) was not copied into the registry, as it lies on the same disk. But {host()}"
                f" does not see {ticket.origin} as it was then. Submit the job again."
            )
        trees.unpack_from(trees.read_in_file(stored), ticket.size, root)

    def deliver(self, outputs: Sequence[Outgoing]) -> list[Exception | None]:
        return [_error_of(self._store, delivery, tree) for delivery, tree, _ in outputs]

    def _store(self, delivery: Delivery, tree: Tree) -> None:
        with outbox.storing(self._outputs, delivery) as file:
            for start in range(0, tree.size, trees.PIECE):
                file.write(tree.read(start, start + trees.PIECE))


_through_the_coordinator = ThroughTheCoordinator()


def route() -> ThroughTheCoordinator | ThroughAStore:
    store = running.process_call and running.process_call.file_store
    return ThroughAStore(*store) if store else _through_the_coordinator


def deliver(outputs: Sequence[Outgoing]) -> list[Exception | None]:
    """Deliver outputs to the caller of the running call. Returns once each is safe there, or with its error."""
    if running.current_call() is running.process_call is not None:
        return route().deliver(outputs)
    return [
        _error_of(inbox.accept, delivery, functools.partial(trees.unpack_from, tree.read, tree.size))
        for delivery, tree, _ in outputs
    ]


def answer(client: Client, request: requests.Request) -> object:
    """Answer the coordinator's `ReadFiles` or `Deliver`, on a helper thread."""
    if isinstance(request, requests.ReadFiles):
        return sending.piece(*request)
    assert isinstance(request, requests.Deliver)
    arrivals = [(Delivery(*fields), source) for fields, source in request.outputs]
    errors = [_error_of(inbox.accept, one[0], functools.partial(_unpack, client, *one)) for one in arrivals]
    return [error and pickled(error) for error in errors]


def _unpack(client: Client, delivery: Delivery, source: Ref | Parcel, root: str) -> None:
    if isinstance(source, Ref):
        with (content := _Arriving(root, delivery.size, delivery.path, notify)).pulling(client, source):
            transfers.from_coordinator(client, source, content)
    else:
        with contextlib.closing(Unpacker(root)) as unpacker:
            unpacker.write(0, source.parts[0])


def _error_of(work: Callable[..., object], *arguments: object) -> Exception | None:
    try:
        work(*arguments)
    except (OSError, ValueError, WorkersError) as error:
        return error
    return None


def _client() -> Client:
    return current.stack[0] if running.process_call is not None else current()
