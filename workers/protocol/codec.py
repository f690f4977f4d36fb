"""Messages to frames and back. A message is a tuple of msgpack values, payloads, refs and frozensets."""

import itertools
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import msgpack

from workers.protocol.frames import CHUNK, HEADER, LANE_MASK, FrameReader, ProtocolError, frame
from workers.protocol.parcel import Parcel, Ref, allocate

Message = Sequence[Any]
CHUNK_SIZE = 1 << 20
_JOINED_BELOW = 64 << 10
_PARCEL, _REF, _SET = range(3)
_ARRAY_OF_ONE, _LONG_ARRAY, _ARRAY_HEADER = 0x91, 0xDD, struct.Struct("!BI")  # as msgpack writes them
_TEXT_ERRORS = "surrogatepass"  # file names and exception texts may hold lone surrogates
_SMALL_BUFFER = {"buf_size": 1024} if msgpack.version >= (1, 1) else {}  # it grows, and the driver has one per worker


class RefCounter(Protocol):
    """Counts the refs that cross one link, so that the driver knows who holds what."""

    def sending(self, ref: Ref) -> int: ...
    def received(self, key: int) -> Ref: ...


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors=_TEXT_ERRORS)
    return packed


def unpack(body: bytes | memoryview, **options: Any) -> Any:
    try:
        return msgpack.unpackb(body, use_list=False, unicode_errors=_TEXT_ERRORS, **options)
    except (ValueError, TypeError, LookupError, OverflowError, OSError, MemoryError) as error:
        raise ProtocolError(f"an envelope cannot be read: {error!r}") from error


def merged(frames: Sequence[tuple[int, memoryview]]) -> bytes:
    """One lane's frames as bytes again, with runs of single messages in one envelope, which is quicker to read."""
    if len(frames) == 1:
        return frame(*frames[0])
    pieces: list[bytes] = []
    run: list[memoryview] = []
    for (tag, body), (next_tag, _) in itertools.pairwise(frames):
        # An envelope that chunks may follow stays apart: if they never come, it is dropped whole.
        if tag == next_tag and not tag & CHUNK and body[0] == _ARRAY_OF_ONE:
            run.append(body[1:])
            continue
        if run:
            pieces.append(_envelope(tag, run))
            run = []
        pieces.append(frame(tag, body))
    if run:
        pieces.append(_envelope(frames[-1][0], run))
    return b"".join([*pieces, frame(*frames[-1])])


def _envelope(lane: int, packed_messages: list[memoryview]) -> bytes:
    return frame(lane, b"".join([_ARRAY_HEADER.pack(_LONG_ARRAY, len(packed_messages)), *packed_messages]))


class Encoder:
    def __init__(self, ledger: RefCounter) -> None:
        self._ledger = ledger
        self._parts: list[memoryview] = []
        self._pack = msgpack.Packer(default=self._extend, unicode_errors=_TEXT_ERRORS, **_SMALL_BUFFER).pack

    def encode(self, lane: int, messages: Sequence[Message]) -> Iterable[bytes | memoryview]:
        """The pieces to write, in order. Large parcels are not copied."""
        try:
            head = frame(lane, self._pack(messages))
        except BaseException:
            self._parts = []
            raise
        if not self._parts:
            return (head,)
        parts, self._parts = self._parts, []
        if sum(map(len, parts)) < _JOINED_BELOW:
            return (head + frame(lane + CHUNK, b"".join(parts)),)
        return _chunked(head, lane, parts)

    def _extend(self, value: object) -> object:
        if isinstance(value, Parcel):
            self._parts += [part for part in value.parts if len(part)]
            keys = [self._ledger.sending(ref) for ref in value.refs]
            return msgpack.ExtType(_PARCEL, pack(([len(part) for part in value.parts], keys)))
        if isinstance(value, Ref):
            return msgpack.ExtType(_REF, pack(self._ledger.sending(value)))
        if isinstance(value, frozenset):
            return msgpack.ExtType(_SET, pack(list(value)))
        raise TypeError(f"{type(value).__name__} cannot be part of a message")


def _chunked(head: bytes, lane: int, parts: list[memoryview]) -> Iterator[bytes | memoryview]:
    yield head
    for part in parts:
        for at in range(0, len(part), CHUNK_SIZE):
            piece = part[at : at + CHUNK_SIZE]
            yield HEADER.pack(lane + CHUNK, len(piece))
            yield piece


class Decoder:
    joins_midway = False
    """Whether the stream may begin with chunks whose envelope another reader has had."""

    def __init__(self, ledger: RefCounter) -> None:
        self._ledger = ledger
        self._frames = FrameReader()
        self._new_gaps: list[memoryview] = []
        self._waiting: dict[int, tuple[Sequence[Message], deque[memoryview]]] = {}
        """Each lane's messages whose parcels are still arriving, and the memory yet to be filled."""

    def feed(self, data: memoryview) -> list[tuple[int, Sequence[Message]]]:
        """Returns (lane, messages) for all that `data` completes. Raises ProtocolError."""
        complete = []
        for tag, body in self._frames.feed(data):
            if tag & CHUNK:
                if self._fill(tag & LANE_MASK, body):
                    complete.append((tag & LANE_MASK, self._waiting.pop(tag & LANE_MASK)[0]))
                continue
            messages = unpack(body, ext_hook=self._extension)
            if self._waiting:
                self._waiting.pop(tag, None)  # its sender, a runner, died half way
            if self._new_gaps:
                self._waiting[tag] = (messages, deque(self._new_gaps))
                self._new_gaps = []
            else:
                complete.append((tag, messages))
        return complete

    def _fill(self, lane: int, chunk: memoryview) -> bool:
        if self.joins_midway and lane not in self._waiting:
            return False
        gaps = self._waiting[lane][1] if lane in self._waiting else deque()
        while len(chunk):
            if not gaps:
                raise ProtocolError("a chunk arrived that no envelope announced")
            gap = gaps.popleft()
            size = min(len(gap), len(chunk))
            gap[:size] = chunk[:size]
            chunk = chunk[size:]
            if size < len(gap):
                gaps.appendleft(gap[size:])
        return not gaps

    def _extension(self, code: int, body: bytes) -> object:
        if code == _PARCEL:
            sizes, keys = unpack(body)
            parts = [allocate(size) for size in sizes]
            self._new_gaps += [part for part in parts if len(part)]
            return Parcel(parts, [self._ledger.received(key) for key in keys])
        if code == _REF:
            return self._ledger.received(unpack(body))
        if code == _SET:
            return frozenset(unpack(body))
        raise ValueError(f"unknown extension {code}")
