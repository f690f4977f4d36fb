"""What can be found wrong with a map's commands, files and folders before anything runs."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workers.client.packing import name_of
from workers.files import inbox, sending, trees
from workers.files.command import Command
from workers.files.file import given_path
from workers.files.folders import Folders
from workers.files.item_folders import OUTPUTS
from workers.observe.text import name_the_item
from workers.serialize import pickling


def check(f: Callable[..., Any], folders: Folders | None, calls: Iterable[Sequence[Any]], *, is_stored: bool) -> None:
    """Check the files, command and folder of each item, whose arguments are in `calls`.

    Raises ValueError, FileNotFoundError or FileExistsError.
    """
    command, bound = f, functools.partial(int)
    if type(f) is functools.partial:
        command, bound = f.func, f
    seen: set[str] = set()
    taken: dict[str, int] = {}
    for index, args in enumerate(calls):
        try:
            for file in () if pickling.ATOMS.issuperset(map(type, args)) else pickling.files_in(args):
                if file._ticket is None and file._offer is None and (path := given_path(file)) not in seen:
                    sending.listed_input(path)
                    seen.add(path)
            if isinstance(command, Command):
                command.check((*bound.args, *args), bound.keywords)
            if folders is not None:
                _check_folder(folders.name_of(index, args), index, taken, is_stored=is_stored)
        except Exception as error:
            name_the_item(error, name_of(f), index, args)
            error.add_note("Nothing has been run.")
            raise
    _refuse_nesting(taken)


def _check_folder(name: str, index: int, taken: dict[str, int], *, is_stored: bool) -> None:
    if (earlier := taken.setdefault(os.path.normcase(path := os.path.abspath(name)), index)) != index:
        raise ValueError(inbox.same_folder(earlier, index, name))
    try:
        os.lstat(path)
    except FileNotFoundError:
        return
    if os.path.islink(path) or not os.path.isdir(path):
        raise inbox.not_ours([name])
    # A stored item may not have to run at all.
    if not is_stored and (own := inbox.users_files_in(path).intersection(OUTPUTS)):
        raise inbox.not_ours([trees.joined(name, one) for one in sorted(own)])


def _refuse_nesting(taken: dict[str, int]) -> None:
    for path, index in taken.items():
        inner = path
        while inner != (inner := os.path.dirname(inner)):
            if inner in taken:
                raise ValueError(f"The folder of item {index}, {path}, lies within that of item {taken[inner]}.")
