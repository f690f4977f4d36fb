"""A client's end of a service lane: requests and events in both directions, over a socket.

Two threads serve it. The caller's thread never touches the socket, so an interrupt cannot tear a frame. An attached
script makes one exception, in `workers.named.driver`.
"""

import itertools
import os
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any, Protocol, cast

from workers.client.base import Client, Reply
from workers.client.holders import Ledger
from workers.errors import WorkerLost, WorkersError
from workers.protocol import messages, relaying, requests
from workers.protocol.calls import Call, Fault
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import SERVICE
from workers.protocol.parcel import Payload, ReadBuffer
from workers.serialize import pickling
from workers.threads import OWN_THREADS, in_background, why_no_helper

_TAKEN_OVER = "The cluster's coordinator died before it had answered this call, and another has taken its place."


class ByteStream(Protocol):
    def sendall(self, data: bytes | memoryview, /) -> None: ...
    def recv_into(self, buffer: memoryview, /) -> int: ...


class ServiceLane:
    ticket: Callable[[], int] = int
    """Gives the ticket of the call in which a request is being made. A runner sets this."""

    def __init__(self, sock: ByteStream, client: Client, why_ended: str = "This cluster is closed.") -> None:
        self.why_ended, self.has_ended = why_ended, False
        self.has_told = False
        """Whether a message that gets no answer was sent. Only the answer to a later one shows that it has arrived."""
        self.ledger = Ledger(client)
        self.calls: dict[int, Call] = {}
        """The calls that the coordinator has, by key."""
        self._socket, self._client, self._pid = sock, client, os.getpid()
        self._numbers = itertools.count(1)
        self._replies: dict[int, Reply] = {}
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._unanswered: dict[int, Message] = {}
        """The requests that have been written and not yet answered, by number."""
        if why := why_no_helper():  # later on, nobody could be told that there is none
            raise WorkersError(why)
        for work in (self._read, self._write):
            threading.Thread(target=work, name=f"{OWN_THREADS}service", daemon=True).start()

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        self._post(self.asking(reply, request))
        if reply is None:
            self.has_told = True
        if self.has_ended:
            self._fail_all()

    def asking(self, reply: Reply | None, request: requests.Request) -> Message:
        """The message to write. Whoever writes it elsewhere passes what comes back there to `handle`."""
        if reply is not None:
            if os.getpid() != self._pid:
                raise WorkersError(
                    "This process was forked from a worker. Only the worker itself can reach the driver."
                )
            reply.token = next(self._numbers)
            self._replies[reply.token] = reply
        number = 0 if reply is None else reply.token
        return messages.ASK, number, requests.number_of(request), request, self.ticket()

    def abandon(self, reply: Reply) -> None:
        if not reply.token:
            reply.settle(error=WorkersError("The request was never sent."))
        elif not reply.done():
            self._post((messages.ABANDON, reply.token))
            self.has_told = True

    def _post(self, message: Message | None) -> None:
        self._outbox.put(message)

    def _write(self) -> None:
        encoder = Encoder(self.ledger)
        while self._send(encoder, self._outbox.get()):
            pass

    def _send(self, encoder: Encoder, message: Message | None) -> bool:
        if message is None:
            return False
        if message[0] == messages.ASK and message[1]:
            self._unanswered[message[1]] = message
        try:
            for piece in encoder.encode(SERVICE, (message,)):
                self._socket.sendall(piece)
        except OSError:
            return False
        except Exception as error:  # a value that no message can hold
            if message[0] == messages.ASK and message[1]:
                self.settle(message[1], None, error)
        return message[0] != messages.ASK or type(message[3]) is not requests.CaughtUp or self._ask_again(encoder)

    def _ask_again(self, encoder: Encoder) -> bool:
        """Repeat the unanswered requests, or fail those that cannot be. A new coordinator has ignored all so far."""
        unanswered = list(self._unanswered.values())
        for message in unanswered:
            if type(message[3]) not in requests.REPEATABLE:
                self.settle(message[1], None, WorkerLost(_TAKEN_OVER))
        return all(self._send(encoder, message) for message in unanswered if message[1] in self._unanswered)

    def _catch_up(self, generation: int) -> None:
        self._fail_calls(lambda: WorkerLost(_TAKEN_OVER), Fault.NOBODY)
        self.send(None, requests.CaughtUp(generation))

    def settle(self, number: int, value: Any, error: Exception | None = None) -> None:
        self._unanswered.pop(number, None)
        self._replies.pop(number, Reply()).settle(value, error)

    def _read(self) -> None:
        decoder, buffer = Decoder(self.ledger), ReadBuffer(128 << 10)
        try:
            while data := buffer.read(self._socket.recv_into):
                self.handle(decoder.feed(data))
                del data
        except OSError:
            pass
        except Exception:
            traceback.print_exc()
        finally:  # whatever the reason, nobody may be left waiting
            self.has_ended = True
            self._post(None)
            self._fail_all()

    def handle(self, batches: list[tuple[int, Any]]) -> None:
        for kind, number, first, second in itertools.chain.from_iterable(batch for _, batch in batches):
            try:
                if kind == messages.ANSWER:
                    self.settle(number, *((second,) if first else (None, _open_error(second))))
                elif type(request := requests.rebuild(first, second)) in requests.CALL_EVENTS:
                    relaying.deliver(cast(requests.CallEvent, request), self.calls, _open_error)
                elif isinstance(request, requests.TakenOver):
                    self._catch_up(request.generation)
                elif number:
                    in_background(self._answer, number, request)
                else:
                    self._client.hear(request)
            except Exception:  # one message must not end the session
                traceback.print_exc()

    def _answer(self, number: int, request: requests.Request) -> None:
        try:
            self._post((messages.ANSWER, number, True, self._client.answer(request)))
        except Exception as error:
            self._post((messages.ANSWER, number, False, relaying.pickled(error)))

    def _fail_all(self) -> None:
        for number in list(self._replies):
            self.settle(number, None, WorkersError(self.why_ended))
        self._fail_calls(lambda: WorkersError(self.why_ended), Fault.FINAL)

    def _fail_calls(self, error: Callable[[], Exception], fault: Fault) -> None:
        for key in list(self.calls):
            if (call := self.calls.pop(key, None)) is not None:
                call.failed(error(), fault, -1)


def _open_error(payload: Payload) -> Exception:
    try:
        return cast(Exception, pickling.loads(payload))
    except Exception as error:
        return WorkersError(f"The coordinator answered with an error that cannot be loaded here: {error!r}")
