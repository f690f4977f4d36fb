"""The coordinator's decisions. No I/O, clock or thread: events come in as calls, and actions go to `Outside`.

`cluster` builds the parts, and decides about groups. What it must ask of the features around it comes in as `Hooks`.
`membership` has the workers, and `waits` knows who waits for whom.

`placement` queues a call, then gives it a *ticket* on a free worker. `absences` decides how long a worker with a broken
link is waited for, and gives it no new calls meanwhile.

`reservations` takes several workers in one step, for two kinds of call. A gang gives each worker a call of its own, a
*rank* (`gang_run`). The ranks meet through the coordinator, to agree on an address. One that fails says so before it
cleans up, and the others are interrupted. A call with needs (`packing`) runs on one worker, and *holds* the others.
`deadlines` keeps work off a worker whose time limit is too near.

With `max_memory=`, the loss of a batch for lack of memory names a second group (`cluster`), to which that item is sent
from then on. Such a group adapts from zero, is in no other pool, and replays the `everywhere` calls of the worker that
ran out.
"""
