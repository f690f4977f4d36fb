"""Results on disk: a map's journal, and the record files that it shares with detached jobs."""

from workers.journal.map_journal import MapJournal

__all__ = ["MapJournal"]
