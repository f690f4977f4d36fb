"""The records of earlier releases as today's entries. No value is opened, so the coordinator can use this too."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workers.evidence import catalogue
from workers.evidence.catalogue import Catalogue
from workers.store import results
from workers.store.records import Reader
from workers.store.results import Done, Entry

_AT_ONCE = 4096


def key_of_position(index: int) -> bytes:
    return index.to_bytes(results.KEY_SIZE)


def catalogue_of(digests: Mapping[str, Any]) -> tuple[bytes, bytes]:
    return catalogue.packed(Catalogue(digests["function"], former=digests))


def catalogue_of_grid(
    function: str, fingerprint: str, items: str, python: str, total: int, uses: Mapping[str, str]
) -> tuple[bytes, bytes]:
    """The catalogue of a former named map or job."""
    digests = {"fingerprint": fingerprint, "items": items, "python": python, "total": total, "uses": uses}
    return catalogue_of({"function": function, **digests})


def done_by_position(indices: Sequence[int]) -> Done:
    return Done(list(map(key_of_position, indices)), indices, [0.0] * len(indices), [results.NO_TRACE] * len(indices))


def of_journal(reader: Reader, number: int) -> Iterator[Entry]:
    """The entries of a former journal's file.

    Its first label has the function's digests, and each other one a key and an index.
    """
    catalogue, rows = None, list[tuple[Any, ...]]()

    def block() -> Entry:
        names, indices, *places = zip(*rows, strict=True)
        rows.clear()
        done = done_by_position(indices)._replace(keys=names)
        return results.BLOCK, results.block_of(b"", (catalogue or [b""])[0], done, places)

    for label, *place in reader:
        if isinstance(label, dict):
            yield results.CATALOGUE, (catalogue := catalogue_of(label))
        elif catalogue is not None:  # without those digests, nothing says whose results these are
            rows.append((*label, number, *place))
            if len(rows) == _AT_ONCE:
                yield block()
    if rows:
        yield block()
