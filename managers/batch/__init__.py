"""Batch schedulers: submitting, polling and cancelling, written once.

A scheduler is described by a subclass of `BatchManager`. `manager.connect()` gives a `Scheduler`, which handles any
`Job`; `manager.launch()` builds on that to start workers.
"""

from managers.batch.commands import Scheduler
from managers.batch.job import Identity, Job, JobInfo
from managers.batch.manager import BatchManager, BatchOptions

__all__ = ["BatchManager", "BatchOptions", "Identity", "Job", "JobInfo", "Scheduler"]
