"""A stream of bytes that outlives the links that carry it. Both ends are alike.

On a link it travels as records: a size, a count of the bytes that the sender has received, and that many bytes. So
acknowledgements ride along with other traffic. What was sent is kept, uncopied, until it is acknowledged. Each new
link begins with an empty record either way, whose count tells the other end where to go on.

A *successor* replaces an end that has died, and knows no counts. It begins its links with a record that says so.
The other end confirms, both count from zero, and the successor gets all that the dead one had not acknowledged.
"""

import enum
import struct
from collections import deque

from workers.protocol.frames import ProtocolError
from workers.protocol.states import moved

Piece = bytes | memoryview
RECORD = struct.Struct("!IQ")
WINDOW = 8 << 20
"""The unacknowledged bytes at which a session is full, and its user should wait."""
_END = 0xFFFFFFFF
"""The record size that means that the sender ends the session on purpose."""
_SUCCESSOR = 0xFFFFFFFE
"""The record size that means that the count is the generation of a successor."""
_ACKS_PER_WINDOW = 8
_RECORDS_PER_ACK = 256
_JOINED_BELOW = 64 << 10


class SessionState(enum.Enum):
    OPEN = enum.auto()
    BROKEN = enum.auto()
    RESUMING = enum.auto()
    """The session has a new link, and waits to hear how much the other end has received."""
    CLOSING = enum.auto()
    """The session has sent its end, and still reads."""
    ENDED = enum.auto()


SESSION_MOVES = {
    SessionState.OPEN: {SessionState.BROKEN, SessionState.CLOSING, SessionState.ENDED},
    SessionState.BROKEN: {SessionState.RESUMING, SessionState.ENDED},
    SessionState.RESUMING: {SessionState.OPEN, SessionState.BROKEN, SessionState.ENDED},
    SessionState.CLOSING: {SessionState.ENDED},
    SessionState.ENDED: set(),
}
_OPEN = SessionState.OPEN


class Session:
    """One end of a session. The pieces that its methods return must be written to the present link, in order."""

    def __init__(self, window: int = WINDOW, *, successor: int = 0) -> None:
        """A successor gives its generation, and has no link at first."""
        self.state = SessionState.BROKEN if successor else _OPEN
        self.generation = successor
        """The generation of the last successor at either end."""
        self._is_unconfirmed, self._must_confirm = bool(successor), False
        self._cut_piece: Piece | None = None
        """The whole of the first piece that is kept, if a part of it has been acknowledged."""
        self.sent = self.received = 0
        self.is_full = False
        self.owes_reply = False
        """Whether `replies` has anything."""
        self._window = window
        self._kept: deque[Piece] = deque()
        self._kept_from = 0
        """The place in the stream of the first byte that is kept."""
        self._must_resend = False
        self._withheld_from: int | None = None
        self._acknowledged = self._records_since_ack = 0
        self._torn_header = b""
        self._missing = 0
        """The bytes of the current record that are yet to come."""

    def send(self, piece: Piece) -> tuple[Piece, ...]:
        """Add a piece to the stream, even if the session is full. The piece must not change afterwards."""
        self._kept.append(piece)
        self.sent += len(piece)
        self.is_full = self.sent - self._kept_from >= self._window
        return self._record(piece) if self.state is _OPEN and not self._must_resend else ()

    def feed(self, data: memoryview) -> list[memoryview]:
        """Returns the next bytes of the stream, which point into `data`. Raises ProtocolError."""
        pieces = []
        at, end = 0, len(data)
        while at < end:
            if self._missing:
                pieces.append(piece := data[at : at + self._missing])
                size = len(piece)
                at += size
                self._missing -= size
                self.received += size
                continue
            if self._torn_header or end - at < RECORD.size:
                wanted = RECORD.size - len(self._torn_header)
                self._torn_header += data[at : at + wanted]
                at += wanted
                if len(self._torn_header) < RECORD.size:
                    break
                size, count = RECORD.unpack(self._torn_header)
                self._torn_header = b""
            else:
                size, count = RECORD.unpack_from(data, at)
                at += RECORD.size
            if size == _END:
                self._finish()
                return pieces
            if size == _SUCCESSOR:
                self._meet_successor(count)
            elif self._is_unconfirmed:  # that count is of the dead one's bytes
                continue
            elif count != self._kept_from:
                self._release(count)
            if self.state is SessionState.RESUMING:
                self._move(_OPEN)
                self._must_resend = True
            if size != _SUCCESSOR:
                self._missing = size
                self._records_since_ack += size > 0
        self.owes_reply = self._must_resend or self._ack_is_due()
        return pieces

    def replies(self) -> list[Piece]:
        """The pieces to write: what the last link lost, or an acknowledgement that has found nothing to ride on."""
        resend, self._must_resend, self.owes_reply = self._must_resend, False, False
        if self.state is not _OPEN:
            return []
        pieces = [part for piece in self._kept for part in self._record(piece)] if resend else []
        if self._must_confirm:
            self._must_confirm = False
            pieces.insert(0, RECORD.pack(_SUCCESSOR, self.generation))
        return [*pieces, self._header(0)] if self._ack_is_due() else pieces

    def withhold(self, withholding: bool) -> None:
        """Slow the other end down, by acknowledging no more. To stop reading would also hold up its own counts."""
        if not withholding:
            self._withheld_from = None
            self.owes_reply = self._must_resend or self._ack_is_due()
        elif self._withheld_from is None:
            self._withheld_from = self.received

    def link_broke(self) -> None:
        self._move(SessionState.BROKEN)
        self._torn_header, self._missing, self._must_confirm = b"", 0, False

    def resume(self) -> bytes:
        """The first thing to write to a new link."""
        self._move(SessionState.RESUMING)
        if self._withheld_from is not None:
            self._withheld_from = self.received
        return RECORD.pack(_SUCCESSOR, self.generation) if self._is_unconfirmed else self._header(0)

    def close(self) -> bytes:
        self._move(SessionState.CLOSING)
        return self._header(_END)

    def end(self) -> bytes:
        """End the session at once, whatever is still on its way. Returns a last record for the link, if any."""
        self._finish()
        return self._header(_END)

    def _meet_successor(self, generation: int) -> None:
        if generation < self.generation or self.state is not SessionState.RESUMING:
            raise ProtocolError(f"it claims to be successor number {generation}, out of turn")
        self._is_unconfirmed, self._must_confirm = False, not self._is_unconfirmed
        if generation > self.generation:
            if self._cut_piece is not None:  # users write whole frames, and the successor must begin with one
                self._kept[0], self._cut_piece = self._cut_piece, None
            self.generation, self.sent = generation, sum(map(len, self._kept))
            self._kept_from = self.received = self._acknowledged = 0
            self._withheld_from = self._withheld_from and 0

    def _finish(self) -> None:
        self._move(SessionState.ENDED)
        self._kept.clear()

    def _record(self, piece: Piece) -> tuple[Piece, ...]:
        header = self._header(size := len(piece))
        return (header + piece,) if size < _JOINED_BELOW else (header, piece)

    def _header(self, size: int) -> bytes:
        self._acknowledged = self.received if self._withheld_from is None else self._withheld_from
        self._records_since_ack = 0
        return RECORD.pack(size, self._acknowledged)

    def _ack_is_due(self) -> bool:
        much = (self.received - self._acknowledged) * _ACKS_PER_WINDOW >= self._window
        return (much or self._records_since_ack >= _RECORDS_PER_ACK) and self._withheld_from is None

    def _release(self, count: int) -> None:
        if not self._kept_from <= count <= self.sent:
            raise ProtocolError(f"it claims {count} bytes, having had {self._kept_from} of the {self.sent} sent")
        kept, left = self._kept, count - self._kept_from
        while left > 0:
            left -= len(piece := kept.popleft())
            whole, self._cut_piece = self._cut_piece or piece, None
        if left:
            kept.appendleft(memoryview(piece)[left:])
            self._cut_piece = whole
        self._kept_from = count
        self.is_full = self.sent - count >= self._window

    def _move(self, state: SessionState) -> None:
        self.state = moved(SESSION_MOVES, self.state, state)
