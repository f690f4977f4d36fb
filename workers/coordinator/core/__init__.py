"""The coordinator's decisions. No I/O, clock or thread: events come in as calls, and actions go to `Outside`.

`placement` queues a call, then gives it a *ticket* on a free worker. `absences` decides how long a worker with a broken
link is waited for, and gives it no new calls meanwhile.

A gang marks its pool's workers with its place in the order of calls, so they start nothing that came later. When all
are idle, each gets a call of its own, a *rank* (`gang_run`). It takes all in one step, and the oldest gang goes first,
so gangs cannot deadlock. The marks are lifted while a busy worker waits for a call or a channel. The ranks meet through
the coordinator, to agree on an address. One that fails says so before it cleans up, and the others are interrupted.

With `max_memory=`, the loss of a batch for lack of memory names a second group (`cluster`), to which that item is sent
from then on. Such a group adapts from zero, is in no other pool, and replays the `everywhere` calls of the worker that
ran out.
"""
