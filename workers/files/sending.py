"""The holder's side of a transfer: the trees that this process has offered, whose pieces others ask for."""

import collections
import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from workers.client.base import current
from workers.files.trees import Changed, Tree
from workers.observe.text import listed
from workers.protocol.calls import DRIVER_ID
from workers.protocol.parcel import Parcel
from workers.serialize.travelling import CannotTravel
from workers.worker import running

_SENT_ALONG = 4 << 10
KEPT_IN_MEMORY = 1 << 20
"""The largest input kept in memory. A script may write the next under the same name as soon as it has made its call."""
_MEMORY, _MOST_OFFERS = 64 << 20, 200_000


class Missing(CannotTravel, FileNotFoundError):
    pass


class Unfit(CannotTravel, ValueError):
    pass


class Ticket(NamedTuple):
    """What travels in place of an input."""

    id: str
    size: int
    given: str
    origin: str
    """Its absolute path at the holder's."""
    name: str
    holder: int
    stream: bytes = b""
    """The input's whole stream, if that is small."""


class Offer(NamedTuple):
    ticket: Ticket
    tree: Tree
    stream: bytes
    """The input's whole stream, unless that is large."""


class _Offers:
    """The trees that this process has offered, by id, with the latest at the end."""

    def __init__(self) -> None:
        self.trees: collections.OrderedDict[str, Tree] = collections.OrderedDict()
        self.streams: collections.OrderedDict[str, bytes] = collections.OrderedDict()
        self._held, self._lock = 0, threading.RLock()

    def add(self, id: str, tree: Tree, stream: bytes) -> None:
        with self._lock:
            self.trees[id] = tree
            self.trees.move_to_end(id)
            if stream:
                self._held += len(stream) - len(self.streams.pop(id, b""))
                self.streams[id] = stream
            while self._held > _MEMORY:
                self._held -= len(self.streams.popitem(last=False)[1])
            if len(self.trees) > _MOST_OFFERS:
                self.trees.popitem(last=False)


_offers = _Offers()


def listed_input(path: str) -> Tree:
    """The tree of the input at this path. Raises Missing or Unfit."""
    try:
        tree = Tree(os.path.abspath(path), is_input=True)
    except (FileNotFoundError, NotADirectoryError):
        where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
        (
            error := Missing(f"File({path!r}) cannot be sent: there is no such file or folder{where}.")
        ).errno = errno.ENOENT
        raise error from None
    except (OSError, ValueError) as error:
        raise Unfit(f"File({path!r}) cannot be sent: {error}") from None
    if tree.strays:
        raise Unfit(f"File({path!r}) cannot be sent: {stray_links(tree.strays)}")
    return tree


def stray_links(paths: list[str]) -> str:
    return f"the link {listed(paths)} in it points outside it. Copy that file in, or remove the link."


def offer(path: str) -> Offer:
    """Prepare the input at this path for sending. Raises Missing or Unfit."""
    tree = listed_input(path)
    try:
        id = tree.id()
        stream = _offers.streams.get(id) or (tree.read(0, tree.size) if tree.size <= KEPT_IN_MEMORY else b"")
    except (OSError, Changed) as error:
        raise Unfit(f"File({path!r}) cannot be sent: {error}") from None
    is_small = tree.size <= _SENT_ALONG
    holder = DRIVER_ID if running.process_call is None or not current.stack else current.stack[0].my_id
    return Offer(
        Ticket(id, tree.size, path, tree.root, os.path.basename(tree.root), holder, stream * is_small), tree, stream
    )


def hold(offered: Offer) -> Ticket:
    """Keep an offered input for those who will ask for it, and return its ticket."""
    if not offered.ticket.stream:
        _offers.add(offered.ticket.id, offered.tree, offered.stream)
    return offered.ticket


@contextlib.contextmanager
def lending(key: str, tree: Tree) -> Iterator[None]:
    _lent[key] = tree
    try:
        yield
    finally:
        _lent.pop(key, None)


_lent: dict[str, Tree] = {}


def has(key: str) -> bool:
    return key in _offers.trees


def read(key: str, start: int, end: int) -> bytes:
    """A part of the stream of an offered or lent tree. Raises Changed."""
    if stream := _offers.streams.get(key):
        return stream[start:end]
    if (tree := _lent.get(key) or _offers.trees.get(key)) is None:
        raise Changed("The process that sent this File no longer has it.")
    return tree.read(start, end)


def piece(key: str, start: int, end: int) -> Parcel:
    """The answer to `ReadFiles`."""
    return Parcel([memoryview(read(key, start, end))])
