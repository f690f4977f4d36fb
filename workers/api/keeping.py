"""Where a map keeps its results, if it does."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from workers.api.batch import MapSpec
from workers.client.base import Client
from workers.protocol.calls import Target

if TYPE_CHECKING:
    from workers.api.recall import Recall
    from workers.store.reuse import Choices


class Keeping(NamedTuple):
    journal: object
    key: Callable[..., Any] | None
    name: str | None
    choices: "Choices"

    def recall(self, client: Client, target: Target, spec: MapSpec) -> "Recall":
        """For a journal. It takes the digests of the function as it is now."""
        from workers.api.recall import Recall  # most maps keep nothing, and need not load the store
        from workers.api.stored_work import file_checker, work_of
        from workers.store.journal import Journal

        return Recall(
            Journal(self.journal), work_of(client, spec, self.key), self.choices, file_checker(client, target)
        )
