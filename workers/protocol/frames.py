"""Frames: a tag, a length and a body.

A link has three lanes. The supervisor reads only CONTROL, and passes the other two on without looking inside.
On each lane, a frame of envelopes may be followed by chunks: the raw bytes of the parcels that it mentions.
"""

import struct

CONTROL, CALLS, SERVICE = 0, 2, 4
CHUNK = 1
"""The bit that is added to a lane to tag its chunks."""
LANE_MASK = ~CHUNK

HEADER = struct.Struct("!BI")
MAX_BODY = 64 << 20


class ProtocolError(Exception):
    """The peer sent something that this protocol does not allow."""


def frame(tag: int, body: bytes | memoryview) -> bytes:
    return HEADER.pack(tag, len(body)) + body


class FrameReader:
    """Cuts a byte stream into frames. A chunk is given out piece by piece as it comes, each piece a valid chunk."""

    def __init__(self) -> None:
        self._held = bytearray()
        """The start of a header, or of a body of envelopes."""
        self._tag = 0
        self._missing = 0
        """The bytes of the current body that are yet to come. Zero between frames."""

    def feed(self, data: memoryview) -> list[tuple[int, memoryview]]:
        """Returns (tag, body) pairs. Bodies may point into `data`."""
        frames = []
        at, end = 0, len(data)
        if end > HEADER.size and not self._missing and not self._held:  # most reads are exactly one frame
            tag, size = HEADER.unpack_from(data)
            if size == end - HEADER.size and tag <= SERVICE + CHUNK:
                return [(tag, data[HEADER.size :])]
        while at < end:
            if not self._missing:
                if self._held or end - at < HEADER.size:
                    wanted = HEADER.size - len(self._held)
                    self._held += data[at : at + wanted]
                    at += wanted
                    if len(self._held) < HEADER.size:
                        break
                    self._tag, self._missing = HEADER.unpack(self._held)
                    self._held.clear()
                else:
                    self._tag, self._missing = HEADER.unpack_from(data, at)
                    at += HEADER.size
                if self._tag > SERVICE + CHUNK or not 0 < self._missing <= MAX_BODY:
                    raise ProtocolError(f"a frame with tag {self._tag} and {self._missing} bytes is not allowed")
                if at == end:
                    break
            piece = data[at : at + self._missing]
            at += len(piece)
            self._missing -= len(piece)
            if self._tag & CHUNK or not (self._held or self._missing):
                frames.append((self._tag, piece))
                continue
            self._held += piece
            if not self._missing:
                frames.append((self._tag, memoryview(self._held)))
                self._held = bytearray()
        return frames
