"""What a supervisor must be able to tell a new coordinator, should its own die."""

from typing import Any

from workers.protocol import messages


class Legacy:
    def __init__(self) -> None:
        self.warnings: list[tuple[Any, ...]] = []
        self.death: tuple[Any, ...] | None = None
        """The report of a runner's death, until a coordinator has answered it."""
        self.is_set_up = False
        self.is_abandoned = False
        """The runner was killed because its coordinator died while setting it up."""
        self._last_started = 0

    def warned(self, *details: Any) -> tuple[Any, ...]:
        """Gives the message to send."""
        self.warnings.append(message := (messages.DRAINING, *details))
        return message

    def died(self, epoch: int, ticket: int, *details: Any) -> tuple[Any, ...]:
        """Gives the message to send. An heir must not take the calls of an earlier runner for unstarted."""
        self._last_started = max(self._last_started, ticket)
        self.is_set_up = self.is_abandoned = False
        self.death = messages.RUNNER_DIED, epoch, self._last_started, *details
        return self.death
