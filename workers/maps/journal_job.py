"""What a journal holds of one function, as a job that has ended."""

from typing import Any

from workers.client.options import Duration
from workers.errors import WorkersError
from workers.maps.job import BaseJob, Code, ItemStatus, JobStatus
from workers.store import inputs
from workers.store.journal import UNREADABLE, Journal


def jobs_in(folder: str) -> dict[str, BaseJob]:
    """A job for each function in the journal, by its name. The journal may be in use meanwhile."""
    (journal := Journal(folder, with_details=True)).read()
    index, rows = journal.index, dict[str, list[int]]()
    for row, number in enumerate(index.version_of):
        if (catalogue := index.catalogues.get(index.versions[number][0])) is not None:
            rows.setdefault(catalogue.function.rpartition("<locals>.")[2], []).append(row)
    return {name: _JournalJob(journal, name, own) for name, own in rows.items()}


class _JournalJob(BaseJob):
    """One function's results as a job. Its items are those of every version of the code, in the order of the runs."""

    def __init__(self, journal: Journal, name: str, rows: list[int]) -> None:
        super().__init__()
        self._journal, self._rows, self.name = journal, rows, name
        columns = journal.index.columns
        rows.sort(key=lambda row: (columns["files"][row], columns["indices"][row]))
        self._catalogues = [journal.index.versions[journal.index.version_of[row]][0] for row in rows]

    def status(self) -> JobStatus:
        seconds = self._journal.index.columns["seconds"]
        return JobStatus.of(self.name, "", [ItemStatus("done", "", "", seconds[row]) for row in self._rows])

    def results(self) -> dict[int, Any]:
        return {n: value for n, value in enumerate(self._journal.values(self._rows)) if value is not UNREADABLE}

    def result(self, timeout: Duration | None = None, *, progress: bool | str = False) -> Any:
        return list(self.results().values())

    def inputs(self) -> list[tuple[Any, ...]]:
        index = self._journal.index
        origins = index.origins(self._rows)
        by_run = {run: dict(inputs.loads(index.inputs[run])) for run in {run for run, _ in origins}}
        return [by_run[run].get(position, ()) for run, position in origins]

    def cancel(self) -> bool:
        return False

    def _logs(self) -> dict[int, str]:
        index = self._journal.index
        return {n: index.logs[origin] for n, origin in enumerate(index.origins(self._rows)) if origin in index.logs}

    def _parameters(self) -> list[str]:
        return list(self._journal.index.catalogues[self._catalogues[-1]].parameters)

    def _versions(self) -> dict[int, int]:
        numbers = {id: number for number, id in enumerate(dict.fromkeys(self._catalogues), 1)}
        return dict(enumerate(map(numbers.__getitem__, self._catalogues)))

    def _run_again(self, items: list[int], code: Code) -> None:
        raise WorkersError("A journal holds results, and no code. Run its script again.")
