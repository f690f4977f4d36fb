"""`folder=`: the name of each item's folder, which is the same in the script and on a worker."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from workers.files import fields, inbox, trees
from workers.files.fields import Field, FieldTemplate, Values
from workers.files.file import File, as_in_the_script
from workers.files.item_folders import ItemFolders
from workers.files.outbox import Delivery
from workers.worker import scratch
from workers.worker.running import Running, current_call

_SEPARATORS = re.compile(r"[/\\]")


class Folders:
    """The folders of one map's items. Stored jobs name this class and hold its attributes: keep them."""

    def __init__(self, given: Any) -> None:
        """Raises TypeError unless `given` is a template or a function."""
        self.given: Any = os.path.expanduser(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
        if not (callable(given) or (isinstance(self.given, str) and self.given)):
            raise TypeError(
                f'folder takes a template, such as "runs/{{}}", or a function of the arguments, not {given!r}'
            )
        self.anchor, self.run = os.getcwd(), os.urandom(8).hex()
        self._template = FieldTemplate(self.given) if isinstance(self.given, str) else None
        self.drafts = os.path.join(self._on_their_disk(), f".drafts-{self.run}")
        inbox.anchors[self.run] = self.anchor

    def name_of(self, index: int, args: Sequence[Any]) -> str:
        """The name of an item's folder. Raises ValueError, or what the user's function does."""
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
        """Keep a drafts folder while a map runs.

        Workers that see the script's disk work there, so nothing is copied.
        """
        with contextlib.closing(scratch.Guarded(self.drafts, os.getpid())) as folder:
            with contextlib.suppress(OSError):  # the first output will say what is wrong
                folder.ready()
            yield

    def for_batch(self, call: Running) -> ItemFolders:
        return ItemFolders(call, Delivery("", "", 0, self.anchor, self.run, drafts=self.drafts), self.name_of)

    def hand_over_leftovers(self, index: int, name: str) -> None:
        """Send back an item's folder. This is a call for the worker whose runner has died in that item."""
        if (call := current_call()) is not None:
            self.for_batch(call).hand_over_leftovers(index, name)

    def _on_their_disk(self) -> str:
        """A folder for drafts, on the disk of the items' folders.

        It is the working folder if that will do, as the user may be listing the one that holds the items' folders.
        """
        nearest = os.path.dirname(os.path.join(self.anchor, str(self._template.pieces[0]) if self._template else ""))
        while not os.path.isdir(nearest) and nearest != os.path.dirname(nearest):
            nearest = os.path.dirname(nearest)
        is_here = os.stat(nearest).st_dev == os.stat(self.anchor).st_dev and os.access(self.anchor, os.W_OK)
        return self.anchor if is_here else nearest


def _position(name: str, index: int) -> int:
    if name != "index":
        raise ValueError(f"{{{name}}} is known only on a worker, so it cannot be part of a folder's name.")
    return index


def _as_part(value: Any, field: Field) -> str:
    text = fields.text_of(value.name if isinstance(value, File) else value, field)
    if not set(_SEPARATORS.split(text)).isdisjoint(("", os.curdir, os.pardir)) or os.path.splitdrive(text)[0]:
        raise ValueError(f"{field.text} is {text!r}, which would climb out of its folder, or name none.")
    return text
