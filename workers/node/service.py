"""A runner's line to the driver, for all that is not the next call: nested calls, handles, channels, checkpoints.

Two threads serve it. The main thread never touches this socket, so an interrupt cannot tear a frame.
"""

import itertools
import os
import queue
import socket
import threading
from typing import Any

from workers.client.base import Client, Request, Task
from workers.errors import WorkerLost, WorkersError
from workers.execution import board
from workers.execution.running import Inline, current_call
from workers.node.ledger import RunnerLedger
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.codec import Decoder, Encoder, Message
from workers.protocol.frames import SERVICE
from workers.protocol.parcel import Payload, read_buffer
from workers.serialize import pickling
from workers.serialize.by_value import Namespace
from workers.serialize.failures import payload_error
from workers.state.calls import FollowingCall
from workers.threads import in_background


class RunnerClient(Client):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__()
        self.my_id = 0
        self.ledger = RunnerLedger(self)
        self.direct_line: socket.socket | None = None
        """On which a driver on the same machine sends calls that need no watching."""
        self._socket = sock
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self._requests: dict[int, Request] = {}
        self._tasks: dict[int, Task] = {}
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="workers-service", daemon=True).start()

    def submit(self, task: Task) -> None:
        key = id(task)
        self._tasks[key] = task
        task.starting(0)  # past cancelling from here: only the driver knows whether it has begun
        call = (task.function, task.arguments, task.target, task.flags, task.timeout, task.checkpoint)
        if not self.ask("submit", key, *call, task.size, task.behind, task.awaited):
            del self._tasks[key]
            outer = current_call()
            assert outer is not None
            Inline(outer.place, outer.namespace).run(task, self.my_id)

    def interrupt(self, task: Task) -> None:
        self.tell("interrupt_task", id(task))

    def waiting_for(self, task: Task | None) -> None:
        if threading.current_thread() is threading.main_thread():  # only its wait keeps the worker from other calls
            self.tell("waiting", None if task is None else id(task))

    def send(self, request: Request, name: str, *arguments: Any) -> None:
        if os.getpid() != self._pid:
            raise WorkersError("This process was forked from a worker. Only the worker itself can reach the driver.")
        request.token = next(self._numbers)
        self._requests[request.token] = request
        self._outbox.put((messages.ASK, request.token, name, arguments))

    def tell(self, name: str, *arguments: Any) -> None:
        self._outbox.put((messages.ASK, 0, name, arguments))

    def abandon(self, request: Request) -> None:
        if request.token and not request.done():
            self._outbox.put((messages.ABANDON, request.token))

    def _write(self) -> None:
        encoder = Encoder(self.ledger)
        while self._send(encoder, self._outbox.get()):
            pass

    def _send(self, encoder: Encoder, message: Message) -> bool:
        try:
            for piece in encoder.encode(SERVICE, (message,)):
                self._socket.sendall(piece)
        except OSError:
            return False
        except Exception as error:  # a value that no message can hold
            if message[0] == messages.ASK and message[1]:
                self._requests.pop(message[1]).set_exception(error)
        return True

    def _read(self) -> None:
        decoder = Decoder(self.ledger)
        buffer = read_buffer(128 << 10)
        try:
            while size := self._socket.recv_into(buffer):
                self._handle(decoder.feed(buffer[:size]))
        except OSError:
            return

    def _handle(self, batches: list[tuple[int, Any]]) -> None:
        for kind, number, first, second in itertools.chain.from_iterable(batch for _, batch in batches):
            if kind == messages.ASK:
                getattr(self, f"_on_{first}")(number, *second)
            elif first:
                self._requests.pop(number).set_result(second)
            else:
                self._requests.pop(number).set_exception(pickling.loads(second))

    # What the driver asks of this runner

    def _on_task(self, _: int, key: int, event: str, *arguments: Any) -> None:
        task = self._tasks.pop(key) if event in ("finished", "failed") else self._tasks[key]
        if event == "failed":
            arguments = (pickling.loads(arguments[0]), Fault(arguments[1]), arguments[2])
        getattr(task, event)(*arguments)

    def _on_forget(self, _: int, key: int) -> None:
        if key in self.values:
            in_background(self.values.pop, key, None)  # its finalizers are user code

    def _on_give(self, number: int, key: int) -> None:
        in_background(self._give, number, key)

    def _give(self, number: int, key: int) -> None:
        answer: tuple[bool, Payload]
        if key not in self.values:
            lost = WorkerLost(f"The value kept on worker {self.my_id} was lost when its runner was replaced.")
            answer = False, pickling.dumps(lost)
        else:
            try:
                answer = True, pickling.dumps(self.values[key])
            except Exception as error:
                answer = (
                    False,
                    pickling.dumps(payload_error("The kept value", f"pickled on worker {self.my_id}", error)),
                )
        self._outbox.put((messages.ANSWER, number, *answer))


class RunnerCall(FollowingCall):
    def __init__(self, client: RunnerClient, cells: board.Cells, namespace: Namespace) -> None:
        super().__init__("a new worker", cells, namespace)
        self._client = client

    def store_checkpoint(self, item: int, payload: Payload) -> None:
        self._client.ask("checkpoint", int(self.cells[board.STARTED]), item, payload)
