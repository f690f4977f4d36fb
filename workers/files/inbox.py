"""Putting an output in its place at the caller's: whole or not at all, and never over a file of the user's."""

import contextlib
import errno
import filecmp
import os
import stat
import threading
from collections.abc import Callable, Iterable

from workers.files import receipts, trees
from workers.files.outbox import Delivery
from workers.files.receipts import Receipt
from workers.observe.text import listed
from workers.worker.scratch import remove

_placing = threading.RLock()
anchors: dict[str, str] = {}
"""The working folder in which this process made each map, by run. An item of its own may have gone elsewhere since."""


def accept(delivery: Delivery, unpack_into: Callable[[str], None]) -> None:
    """Put an output in its place.

    `unpack_into` writes its tree to a path. Raises OSError or ValueError, which say where.
    """
    destination = os.path.normpath(os.path.join(anchors.get(delivery.run) or os.getcwd(), delivery.path))
    if not delivery.run:
        if _is_there(destination, delivery):
            return
        if os.path.isabs(delivery.path) or os.pardir in os.path.normpath(delivery.path).split(os.sep):
            raise ValueError(
                f"The File {delivery.path!r} that was returned lies outside the working folder, and the caller does not"
                " see it. Return a relative path that stays within the working folder."
            )
    if os.path.lexists(destination) and _receipt_of(destination).token == delivery.token:
        return  # it is told twice, as when a coordinator has died
    draft = ""
    try:
        if not os.path.isdir(parent := os.path.dirname(destination)):
            os.makedirs(parent, exist_ok=True)
        if _may_take(delivery, parent):
            _put_in_place(delivery.place, destination, delivery)
            return
        nearby = delivery.drafts if _is_on_the_disk_of(delivery.drafts, parent) else parent
        unpack_into(draft := os.path.join(nearby, f".draft-{delivery.token}-in"))
        _put_in_place(draft, destination, delivery)
    except OSError as error:
        if type(error) is FileExistsError and error.errno is None:
            raise
        kept = " It stays in the store, so ask for the results again once that is put right." * delivery.is_stored
        raise OSError(
            error.errno, f"{delivery.path} cannot be written at the caller's: {error.strerror}.{kept}"
        ) from None
    except BaseException:
        draft *= not delivery.is_stored  # the next attempt goes on from there
        raise
    finally:
        if draft:
            remove(draft)


def is_as_left(path: str, token: str) -> bool:
    """Whether an item's folder is still there, and no other run's has taken its place."""
    return os.path.isdir(path) and _receipt_of(os.path.abspath(path)).token in ("", token)


def users_files_in(folder: str) -> set[str]:
    with _placing:
        return receipts.foreign_files(folder)


def _receipt_of(path: str) -> Receipt:
    with _placing:
        return receipts.find(path) or receipts.NONE


def _is_there(destination: str, delivery: Delivery) -> bool:
    inode, modified, around = delivery.inodes
    with contextlib.suppress(OSError):
        if destination == delivery.place and os.stat(os.path.dirname(destination)).st_ino == around:
            return os.path.exists(destination)
        return ((status := os.stat(destination)).st_ino, status.st_mtime_ns) == (inode, modified)
    return False


def _may_take(delivery: Delivery, parent: str) -> bool:
    """Whether the item's scratch folder can simply be moved. Its name is random, so if it is here it is that one."""
    return bool(delivery.run) and not delivery.is_stored and _is_on_the_disk_of(delivery.place, parent)


def _is_on_the_disk_of(path: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_dev == os.stat(other).st_dev
    return False


def _put_in_place(draft: str, destination: str, delivery: Delivery) -> None:
    marks = receipts.marks_of(draft)
    with _placing:
        if delivery.is_leftover and _receipt_of(destination).run == delivery.run:
            return  # the item has run again since
        if not os.path.lexists(destination):
            _move(draft, destination)
        else:
            try:
                marks = _replace(draft, destination, delivery, marks)
            except (FileExistsError, ValueError) as error:
                if not delivery.is_stored:
                    _move(draft, beside := f"{destination}.{delivery.token[:6]}.new")
                    error.args = (f"{error} What came is kept as {beside}.",)
                raise
        receipts.note(destination, Receipt(delivery.token, delivery.run, delivery.item, marks))


def _replace(draft: str, destination: str, delivery: Delivery, marks: receipts.Marks) -> receipts.Marks:
    """Put the draft in place of an earlier output. Returns the marks of all that is the library's there afterwards."""
    earlier = _receipt_of(destination)
    if delivery.run and earlier.run == delivery.run and earlier.item != delivery.item:
        raise ValueError(same_folder(earlier.item, delivery.item, delivery.path))
    foreign = {""} if os.path.islink(destination) else receipts.foreign_files(destination)
    if clashes := _clashes(draft, destination, foreign, marks):
        raise not_ours([trees.joined(delivery.path, path) for path in clashes])
    if not foreign and (delivery.run or not (os.path.isdir(draft) and os.path.isdir(destination))):
        os.rename(destination, old := os.path.join(os.path.dirname(destination), f".draft-{delivery.token}-old"))
        try:
            _move(draft, destination)
        except BaseException:
            os.rename(old, destination)
            raise
        remove(old)
        return marks
    for path in receipts.marks_of(destination).keys() - foreign if delivery.run else ():
        os.unlink(trees.joined(destination, path))
    for path, status in list(trees.walk(draft)):
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(trees.joined(destination, path), exist_ok=True)
        elif path not in foreign:
            _move(trees.joined(draft, path), trees.joined(destination, path))
    return earlier.marks | {path: mark for path, mark in marks.items() if path not in foreign}


def _clashes(draft: str, destination: str, foreign: set[str], arriving: Iterable[str]) -> list[str]:
    """The user's files that are in the way. One that is equal to what comes is not."""
    files, found = set(arriving), []
    for path in sorted(foreign):
        new, old, steps = trees.joined(draft, path), trees.joined(destination, path), path.split("/")
        if os.path.lexists(new):
            is_in_the_way = not filecmp.cmp(new, old, shallow=False) if os.path.isfile(old) else True
        else:
            is_in_the_way = any("/".join(steps[:count]) in files for count in range(len(steps)))
        found += [path] * is_in_the_way
    return found


def _move(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # two mounts of one disk
            raise
        tree, draft = trees.Tree(source, is_input=False), f"{target}.draft-{os.urandom(4).hex()}"
        try:
            trees.unpack_from(tree.read, tree.size, draft)
            os.replace(draft, target)
        finally:
            remove(draft)


def same_folder(first: int, second: int, folder: str) -> str:
    return f"Items {first} and {second} have the same folder, {folder!r}. Add a field that differs, such as {{index}}."


def not_ours(paths: list[str]) -> FileExistsError:
    return FileExistsError(
        f"{listed(paths)} would be overwritten, and hpc-workers did not write that, or it was changed since. Move it"
        " away, or choose another name."
    )
