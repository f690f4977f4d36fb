"""Running items, each in an empty folder that then goes to the caller."""

import contextlib
import errno
import glob
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.errors import Requeue
from workers.evidence.catalogue import FactKind
from workers.files import routes, sending, trees
from workers.files.outbox import Delivery
from workers.files.routes import Outgoing
from workers.observe.notices import flush_notices
from workers.threads import on_main_thread
from workers.worker import board, file_reads, running, scratch
from workers.worker.running import Running
from workers.worker.system import family

OUTPUTS = ("stdout.txt", "stderr.txt")
_NEARLY_FULL = 1 << 20
_GATHERED_FOR, _MOST_GATHERED, _BYTES_GATHERED = 0.05, 64, 1 << 20
"""The limits on gathering folders. Those of quick items go together, as a message for each would outlast them."""


class ItemFolders:
    """The folders of one batch's items. Its results leave only after `finish`, so none arrives before its folder."""

    def __init__(self, call: Running, blank: Delivery, name_of: Callable[[int, Sequence[Any]], str]) -> None:
        """`blank` has what all its deliveries have in common."""
        self._call, self._blank, self._name_of = call, blank, name_of
        self._is_seen = os.path.isdir(blank.drafts)
        self._gathered: dict[int, Outgoing] = {}
        self._gathered_since = 0.0
        self._errors: dict[int, Exception] = {}
        if self._is_seen:
            file_reads.own_folders.add(blank.drafts)

    def run(self, index: int, f: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        call, name, token, began = self._call, self._name_of(index, args), os.urandom(12).hex(), time.monotonic()
        place = self._new_folder(f"{self._blank.run}.{index}.{token}")
        delivery = self._blank._replace(token=token, path=name, item=index, place=place)
        try:
            with _running_in(call, place, name, is_command=hasattr(getattr(f, "func", f), "takes_a_folder")):
                value = call.call(f, args, {})
            output = self._output(delivery)
            if output.tree.strays:
                raise ValueError(f"{name} cannot be brought back whole: {sending.stray_links(output.tree.strays)}")
        except BaseException as error:
            if call.timed_out:
                call.cells[board.ARMED] = 0
                call.end_children(began)
            if call.timed_out or not isinstance(error, KeyboardInterrupt | Requeue):
                self._hand_over_after(error, delivery)
            self._remove([place])
            raise
        file_reads.note_of_item(FactKind.LEFT, name, token)
        self._gathered_since = self._gathered_since if self._gathered else began
        self._gathered[index] = output
        is_full = len(self._gathered) >= _MOST_GATHERED or output.tree.size > _BYTES_GATHERED
        if is_full or time.monotonic() > self._gathered_since + _GATHERED_FOR:
            self.finish()
        return value

    def finish(self) -> dict[int, Exception]:
        """Deliver the gathered folders. Returns, by index, why those of items that succeeded have not arrived."""
        if self._gathered:
            with file_reads.unnoticed():
                errors = zip(self._gathered, routes.deliver(list(self._gathered.values())), strict=True)
            self._errors |= {index: error for index, error in errors if error is not None}
            self.close()
        return self._errors

    def close(self) -> None:
        self._remove([output.delivery.place for output in self._gathered.values()])
        self._gathered.clear()

    def hand_over_leftovers(self, index: int, name: str) -> None:
        """In a new runner, deliver the folder of the item in which the last one died."""
        for parent in filter(os.path.isdir, (self._blank.drafts, own_scratch())):
            for place in glob.glob(os.path.join(glob.escape(parent), f"{self._blank.run}.{index}.*")):
                about: dict[str, Any] = {"token": place.rpartition(".")[2], "path": name, "item": index, "place": place}
                routes.deliver([self._output(self._blank._replace(is_leftover=True, **about))])
                self._remove([place])

    def _new_folder(self, name: str) -> str:
        try:
            with file_reads.unnoticed():
                os.mkdir(place := os.path.join(self._blank.drafts if self._is_seen else own_scratch(), name))
        except OSError as error:
            text = f"The item can have no folder on {routes.host()}: {error}. Set TMPDIR there to one with room."
            raise OSError(error.errno, text) from None
        return place

    def _output(self, delivery: Delivery) -> Outgoing:
        with file_reads.unnoticed():
            tree = trees.Tree(delivery.place, is_input=False)
            for entry in [entry for entry in tree.entries if entry.target]:  # it may name the scratch folder
                os.unlink(link := trees.joined(tree.root, entry.path))
                os.symlink(entry.target, link)
        return Outgoing(delivery._replace(size=tree.size), tree, self._is_seen)

    def _hand_over_after(self, error: BaseException, delivery: Delivery) -> None:
        """Deliver the folder of an item that failed. The item's own error stays the one that is raised."""
        notes, failure = [f"What the item left is in {delivery.path}."], None
        if not self._is_seen and (call := running.current_call()) is not None and call.spans_hosts:
            notes.append(
                f"Its ranks were on several hosts, which must all see its folder, {delivery.place}. If they do not,"
                ' give the manager env={"TMPDIR": a folder that they share}.'
            )
        with file_reads.unnoticed():
            try:
                is_full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
                if is_full or shutil.disk_usage(delivery.place).free < _NEARLY_FULL:
                    notes.append(
                        f"The disk of {os.path.dirname(delivery.place)} on {routes.host()}, where it ran, is full."
                    )
                for path in (output := self._output(delivery)).tree.strays:
                    os.unlink(trees.joined(delivery.place, path))
                (failure,) = routes.deliver([output])
            except Exception as other:
                failure = other
        if failure is not None:
            notes[0] = f"What the item left could not be brought back: {failure}"
        vars(error).setdefault("__notes__", []).extend(notes)  # even if it is frozen

    def _remove(self, places: list[str]) -> None:
        with file_reads.unnoticed():
            for place in places:
                scratch.remove(place)


def own_scratch() -> str:
    """This process's scratch folder. A runner's is its supervisor's, and so outlasts it."""
    is_supervised = running.process_call is not None and running.process_call.is_supervised
    file_reads.own_folders.add(folder := scratch.of(os.getppid() if is_supervised else os.getpid()).ready())
    return folder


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
    if call is not running.process_call:
        flush_notices()  # one that is on its way is for the user, and not for the item's stderr.txt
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
