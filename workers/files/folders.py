"""`folder=`: the name of each item's folder, and running an item in an empty one that then goes to the caller."""

import contextlib
import errno
import glob
import os
import re
import shutil
import stat
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.errors import Requeue
from workers.evidence.catalogue import FactKind
from workers.files import fields, inbox, routes, sending, trees
from workers.files.fields import Field, Template, Values
from workers.files.file import File, as_in_the_script
from workers.files.outbox import Delivery
from workers.threads import on_main_thread
from workers.worker import board, file_reads, running, scratch
from workers.worker.running import Running
from workers.worker.system import family

OUTPUTS = ("stdout.txt", "stderr.txt")
_SEPARATORS = re.compile(r"[/\\]")
_NEARLY_FULL = 1 << 20


class Folders:
    """Of one map. Stored jobs name this class and hold its attributes: keep them."""

    def __init__(self, given: Any) -> None:
        """Raises TypeError."""
        self.given: Any = os.path.expanduser(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
        if not (callable(given) or (isinstance(self.given, str) and self.given)):
            raise TypeError(
                f'folder takes a template, such as "runs/{{}}", or a function of the arguments, not {given!r}'
            )
        self.anchor, self.run = os.getcwd(), os.urandom(8).hex()
        self._template = Template(self.given) if isinstance(self.given, str) else None
        self.drafts = os.path.join(self._on_their_disk(), f".drafts-{self.run}")
        inbox.anchors[self.run] = self.anchor

    def name_of(self, index: int, args: Sequence[Any]) -> str:
        """Raises ValueError, or what the user's function does."""
        with as_in_the_script():
            if self._template is not None:
                values = Values(args, {}, lambda name: _position(name, index))
                name = self._template.filled(lambda field: _as_part(values.of(field), field))
            elif not isinstance(name := self.given(*args), str | os.PathLike):
                raise TypeError(f"The function that was given as folder= must return a path, not {name!r}")
            elif os.pardir in _SEPARATORS.split(name := os.fspath(name)):
                raise ValueError(f"The folder {name!r} climbs out with `..`. If that is meant, give an absolute path.")
        if "\0" in name or trees.is_within(self.anchor, os.path.normpath(os.path.join(self.anchor, name))):
            raise ValueError(f"{name!r} cannot be an item's folder, which must be one of its own.")
        return os.path.normpath(name)

    @contextlib.contextmanager
    def with_drafts(self) -> Iterator[None]:
        """While a map runs, workers that see the script's disk work on that, so that nothing has to be copied."""
        with contextlib.closing(scratch.Guarded(self.drafts, os.getpid())) as folder:
            with contextlib.suppress(OSError):  # the first output will say what is wrong
                folder.ready()
            yield

    def call(self, call: Running, index: int, f: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Run one item."""
        name, token, began = self.name_of(index, args), os.urandom(12).hex(), time.monotonic()
        with file_reads.unnoticed():
            place, is_seen = self._new_folder(f"{self.run}.{index}.{token}")
        delivery = Delivery(token, name, 0, self.anchor, self.run, index, place, (), self.drafts)
        try:
            try:
                with _running_in(call, place, name, is_command=hasattr(getattr(f, "func", f), "takes_a_folder")):
                    value = call.call(f, args, {})
            except BaseException as error:
                if call.timed_out:
                    call.cells[board.ARMED] = 0
                    call.end_children(began)
                if call.timed_out or not isinstance(error, KeyboardInterrupt | Requeue):
                    _hand_over_after(error, delivery, is_seen)
                raise
            _hand_over(delivery, is_seen)
        finally:
            with file_reads.unnoticed():
                scratch.remove(place)
        file_reads.note_of_item(FactKind.LEFT, name, token)
        return value

    def hand_over_leftovers(self, index: int, name: str) -> None:
        """In a new runner: the folder of the item in which the last one died."""
        for parent in filter(os.path.isdir, (self.drafts, own_scratch())):
            for place in glob.glob(os.path.join(glob.escape(parent), f"{self.run}.{index}.*")):
                token = place.rpartition(".")[2]
                try:
                    _hand_over(
                        Delivery(token, name, 0, self.anchor, self.run, index, place, (), self.drafts, True), False
                    )
                finally:
                    scratch.remove(place)

    def _on_their_disk(self) -> str:
        """The working folder if that will do, as the user may be listing the one that holds the items' folders."""
        nearest = os.path.dirname(os.path.join(self.anchor, str(self._template.pieces[0]) if self._template else ""))
        while not os.path.isdir(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        is_here = os.stat(nearest).st_dev == os.stat(self.anchor).st_dev and os.access(self.anchor, os.W_OK)
        return self.anchor if is_here else nearest

    def _new_folder(self, name: str) -> tuple[str, bool]:
        is_seen = os.path.isdir(self.drafts)
        try:
            parent = self.drafts if is_seen else own_scratch()
            os.mkdir(place := os.path.join(parent, name))
        except OSError as error:
            raise OSError(
                error.errno,
                f"The item can have no folder on {routes.host()}: {error}. Set TMPDIR there to one with room.",
            ) from None
        file_reads.own_folders.add(parent)
        return place, is_seen


def own_scratch() -> str:
    """A runner's is its supervisor's, and so outlasts it."""
    is_supervised = running.process_call is not None and running.process_call.is_supervised
    file_reads.own_folders.add(folder := scratch.of(os.getppid() if is_supervised else os.getpid()).ready())
    return folder


def _position(name: str, index: int) -> int:
    if name != "index":
        raise ValueError(f"{{{name}}} is known only on a worker, so it cannot be part of a folder's name.")
    return index


def _as_part(value: Any, field: Field) -> str:
    text = fields.text_of(value.name if isinstance(value, File) else value, field)
    if not set(_SEPARATORS.split(text)).isdisjoint(("", os.curdir, os.pardir)) or os.path.splitdrive(text)[0]:
        raise ValueError(f"{field.text} is {text!r}, which would climb out of its folder, or name none.")
    return text


@contextlib.contextmanager
def _running_in(call: Running, place: str, name: str, *, is_command: bool) -> Iterator[None]:
    outer, call.item_folder = call.item_folder, (place, name, is_command)
    try:
        if is_command:  # it gives its program the folder and the files, and this process stays as it is
            yield
        else:
            with _as_working_folder(call, place):
                try:
                    yield
                except Exception:
                    traceback.print_exc()
                    raise
    finally:
        call.item_folder = outer


@contextlib.contextmanager
def _as_working_folder(call: Running, place: str) -> Iterator[None]:
    if call is not running.process_call and not on_main_thread():
        raise ValueError(
            "folder= changes the working folder of the whole process, which a map that runs on one of its threads must"
            " not do. Add workers, or use pmap on the main thread."
        )
    with contextlib.ExitStack() as undo:
        with file_reads.unnoticed():
            routes.outer_folders.append(outer := os.getcwd())
            undo.callback(routes.outer_folders.pop)
            os.chdir(place)
            undo.callback(os.chdir, outer)
            for number, stream in ((1, "stdout"), (2, "stderr")):
                _flush(stream)
                undo.callback(os.close, earlier := os.dup(number))
                with open(OUTPUTS[number - 1], "ab") as file:
                    os.dup2(file.fileno(), number)
                undo.callback(os.dup2, earlier, number)
                if call is not running.process_call:  # a notebook's streams do not lead to the descriptors
                    text = undo.enter_context(open(number, "w", buffering=1, closefd=False, encoding="utf-8"))
                    undo.callback(setattr, sys, stream, getattr(sys, stream))
                    setattr(sys, stream, text)
                undo.callback(_flush, stream)
        yield


def _flush(stream: str) -> None:
    family.flush_c_streams()
    with contextlib.suppress(Exception):
        getattr(sys, stream).flush()


def _hand_over(delivery: Delivery, is_seen: bool) -> None:
    with file_reads.unnoticed():
        tree = trees.Tree(delivery.place, is_input=False)
        for path in tree.strays:
            os.unlink(trees.joined(tree.root, path))
        for entry in [entry for entry in tree.entries if stat.S_ISLNK(entry.mode)]:  # it may name the scratch folder
            os.unlink(link := trees.joined(tree.root, entry.path))
            os.symlink(entry.target, link)
        routes.deliver(delivery._replace(size=tree.size), tree, may_be_seen=is_seen)
    if tree.strays:
        raise ValueError(
            f"The folder {delivery.path} has arrived without one thing: {sending.stray_links(tree.strays)}"
        )


def _hand_over_after(error: BaseException, delivery: Delivery, is_seen: bool) -> None:
    """The item's own error stays the one that is raised."""
    notes = [f"What the item left is in {delivery.path}."]
    with contextlib.suppress(OSError):
        if (
            getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
            or shutil.disk_usage(delivery.place).free < _NEARLY_FULL
        ):
            notes.append(f"The disk of {os.path.dirname(delivery.place)} on {routes.host()}, where it ran, is full.")
    try:
        _hand_over(delivery, is_seen)
    except Exception as failure:
        notes[0] = f"What the item left could not be brought back: {failure}"
    vars(error).setdefault("__notes__", []).extend(notes)  # even if it is frozen
