"""Running one item of a stored job in the user's own process."""

import contextlib
import functools
import pdb
import sys
import traceback
from collections.abc import Callable
from typing import Any

from workers.errors import WorkersError
from workers.jobs import layout
from workers.jobs.folder import RegistryFolder
from workers.jobs.history import JobHistory
from workers.jobs.items import ItemCall
from workers.observe.text import as_text
from workers.store.records import Reader
from workers.store.values import PYTHON
from workers.worker import running, seeds


def run(folder: RegistryFolder, history: JobHistory, item: int, *, debug: bool) -> Any:
    code_folder, spec = history.code()
    if spec.python != PYTHON:
        raise WorkersError(f"The job {history.name!r} can run only under Python {spec.python}, and this is {PYTHON}.")

    @functools.cache
    def reading(name: str) -> Reader | None:
        path = f"{code_folder if name == layout.WORK_FILE else history.home}/{name}"
        data = folder.read(path)
        return None if data is None else layout.reader_of(data, folder.path(path))

    call = ItemCall("this process", spec, reading)
    call.file_store = layout.file_store(folder.root, history.name)
    fallback = [folder.path(spec.code["project"])] if "project" in spec.code else []
    outer, running.process_call = running.process_call, call
    sys.path += fallback
    try:
        with contextlib.nullcontext() if spec.seed is None else seeds.restoring():
            f, args, kwargs = call.prepare(item)
            if call.holding is not None:
                args, kwargs = call.holding.held.tied(item, args, kwargs)
            f, args, kwargs = call.load_checkpoint().call or (f, args, kwargs)
            return _debugged(functools.partial(f, *args, **kwargs)) if debug else f(*args, **kwargs)
    finally:
        call.leave()
        running.process_call = outer
        for path in fallback:
            sys.path.remove(path)


def _debugged(call: Callable[[], Any]) -> Any:
    try:
        return pdb.runcall(call)
    except Exception as error:
        print(as_text("".join(traceback.format_exception_only(error))), "This is where it was raised:", sep="")
        pdb.post_mortem(error.__traceback__)
        raise
