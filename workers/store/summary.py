"""A journal's index in one file, so that opening it does not cost more with every run. It holds nothing of its own."""

import contextlib
import itertools
import os
from collections.abc import Mapping

from workers.errors import WorkersError
from workers.protocol.codec import pack, unpack
from workers.shipping import cache
from workers.store.index import Index
from workers.store.records import Reader, file_of

_NAME = "summary"


def read(folder: str, files: Mapping[int, str], index: Index) -> int:
    """Adds it to an empty index. Returns how many of the journal's files, from the first, it stands for."""
    path = os.path.join(folder, _NAME)
    with contextlib.suppress(OSError, WorkersError), open(path, "rb") as file:
        for record in (reader := Reader(file, path)):
            if record.label == tuple(itertools.islice(files.values(), len(record.label))):
                index.add(unpack(reader.body(record)))
                return len(record.label)
            file.close()
            os.unlink(path)  # some were deleted, and later runs may take their names
            break
    return 0


def write(folder: str, files: Mapping[int, str], index: Index) -> None:
    with contextlib.suppress(OSError):
        cache.write(os.path.join(folder, _NAME), file_of([(list(files.values()), pack(list(index.as_entries())))]))
