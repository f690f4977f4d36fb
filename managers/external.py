"""Workers that the user starts: by hand, in a container, or with another launcher."""

from collections.abc import Sequence
from typing import Unpack

from managers.base import ClusterManager, Options
from managers.launch import Launch, ManagerError, Request, State, Status


class ExternalManager(ClusterManager):
    """Starts nothing, and admits any worker that knows its cookie, for as long as its group is open.

    After `add_workers(manager)`, run `manager.command` anywhere, with `manager.cookie` on its standard input.

    Raises:
        TypeError: an option other than `include` or `max_calls`. The others are for whoever starts the workers.

    Such a worker dials the driver, and is never dialled. It gives up when every address has failed, or after 30 s.
    """

    open_ended = True

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if useless := sorted(options.keys() - {"include", "max_calls"}):
            raise TypeError(f"ExternalManager starts no process, so it cannot apply {', '.join(useless)}.")
        self._request: Request | None = None
        self._address = ""

    @property
    def address(self) -> str:
        """Where workers connect. Raises ManagerError before `add_workers`."""
        self._added()
        return self._address

    @property
    def cookie(self) -> str:
        """The secret that lets a worker in, and so lets its holder run code in the driver."""
        return self._added().secret

    @property
    def command(self) -> str:
        """The shell command for one worker. It holds no secret: it reads the cookie from its standard input."""
        return f'workers start "{self.address}"'

    def launch(self, request: Request) -> Sequence[Launch]:
        self._address, self._request = request.listen(), request
        return [_OpenDoor(self.command)]

    def _added(self) -> Request:
        if self._request is None:
            raise ManagerError("An ExternalManager has no address or cookie until it is given to add_workers.")
        return self._request


class _OpenDoor(Launch):
    job_id = "external"
    count = None

    def __init__(self, command: str) -> None:
        self.command = command

    def status(self) -> Status:
        return Status(State.RUNNING)

    def output(self) -> str:
        return ""

    def cancel(self) -> None:
        """Does nothing. The workers leave when the driver closes their links."""
