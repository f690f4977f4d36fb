"""Maps in the caller: cutting the items into batches, deciding what becomes of each item, and jobs.

`spec` checks the arguments of every kind of map.

`mapping` runs in the caller's thread. It pickles the function once, draws items from the `feed` as needed, and keeps
three batches per worker out. `sizing` makes a batch take about 8 ms or two round trips. A short map of items that were
alike last time gets one batch for each worker. What is left of a batch after three times its planned duration is handed
back. The worker's side is `workers.worker.batches`.

`engine` has no I/O, and a named map's coordinator uses it too. It decides about retries and about what follows a crash,
so none of that depends on how items were batched. `recall` is a map's side of its journal, and `news` what it tells
the coordinator.

`job` is the one interface of jobs. `live_job` and `journal_job` supply it here; `workers.named` and `workers.jobs` too.
"""
