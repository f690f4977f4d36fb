"""What a call can ask about its own run, and how it carries on in the next."""

import math
from typing import Any

from workers.errors import WorkersError
from workers.worker.running import Checkpoint, current_call


def should_stop() -> bool:
    """Whether this worker has been warned that it will be stopped: time to save a checkpoint and raise Requeue."""
    call = current_call()
    return call is not None and call.should_stop()


def time_left() -> float:
    """Seconds until this worker's time limit; `math.inf` if it has none that is known."""
    call = current_call()
    return math.inf if call is None else call.time_left()


def save_checkpoint(state: Any) -> None:
    """Keep `state` for this call's next run, and allow it one: if its worker is lost, it starts again on another.

    Returns once the state is safe outside this process. Outside a call it does nothing.

    Raises:
        pickle.PicklingError: `state` cannot be pickled.

    A call that was made to one id resumes there if it can, else in the same group, else on any worker.
    """
    if (call := current_call()) is not None:
        call.save_checkpoint(Checkpoint((state,), call.successor))


def load_checkpoint(default: Any = None) -> Any:
    """The state that this call last saved, in this run or an earlier one; else `default`."""
    call = current_call()
    state = None if call is None else call.load_checkpoint().state
    return default if state is None else state[0]


def item_seed() -> int:
    """This map item's own 64-bit seed, which depends only on the map's `seed` and the item's position.

    Raises:
        WorkersError: not called from an item of a map with `seed=`.
    """
    call = current_call()
    if call is None or call.seed is None:
        raise WorkersError("item_seed() works only inside an item of a map that was given seed=.")
    return call.seed
