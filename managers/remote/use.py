"""One use of a shared login: it decides how long its calls wait for a login that is down."""

import contextlib
from concurrent.futures import wait
from typing import Any

from managers.launch import ManagerError
from managers.remote.login import Login, User

_LOOK_EVERY = 0.1
_CLEANING_PATIENCE = 2
"""How long a silence holds up cleaning up."""


class GivenUp(ManagerError):
    """A call waits no longer. The login lives on, and may still carry it out."""


class Use:
    def __init__(self, login: Login, user: User) -> None:
        self.login, self.user = login, user
        self.closed = False

    def call(self, method: str, **arguments: object) -> Any:
        """Run a method of the relay. Raises LoginLost, Refused or GivenUp."""
        self._check_patience()
        reply = self.login.ask(method, **arguments)
        while not wait([reply], _LOOK_EVERY).done:
            self._check_patience()
        return reply.result()

    def attempt(self, method: str, seconds: float, **arguments: object) -> bool:
        """For cleaning up. Says whether it was done in time; if not, it is done once the login is back."""
        with contextlib.suppress(ManagerError):
            reply = self.login.ask(method, **arguments)
            for _ in range(round(seconds / _LOOK_EVERY)):
                if wait([reply], _LOOK_EVERY).done:
                    return reply.exception() is None
                if self._is_too_slow_for_cleaning():
                    break
        return False

    def _is_too_slow_for_cleaning(self) -> bool:
        link = self.login.link
        return link.connection.ending is not None or link.is_down(_CLEANING_PATIENCE)

    def _check_patience(self) -> None:
        login = self.login
        login.check()
        cleaning_up = self.closed or (self.user.is_wanted is not None and not self.user.is_wanted())
        impatient = cleaning_up and self._is_too_slow_for_cleaning()
        # Where nobody has a lease, the login itself ends after that silence.
        held_for_others = not self.user.lease and login.link.lease and login.link.is_down(login.silence)
        if impatient or held_for_others:
            raise GivenUp(f"The SSH login to {login.route.destination} is down. Try again when it is back.")
