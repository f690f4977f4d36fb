"""A File that a call has made and returns."""

import os
from typing import NamedTuple

from workers.files import routes, sending, trees
from workers.files.outbox import Delivery
from workers.files.sending import Missing, Unfit
from workers.serialize.travelling import CannotTravel
from workers.worker import running


class InTheWay(CannotTravel, FileExistsError):
    pass


class NotWritten(CannotTravel, OSError):
    pass


class Birth(NamedTuple):
    given: str
    path: str
    """The file's absolute path."""
    folder: tuple[str, str, bool] | None
    """The item's own folder and its name at the caller's, if the file is in one."""
    sent: list[str]

    @classmethod
    def now(cls, given: str) -> "Birth":
        call, path = running.current_call(), os.path.abspath(given)
        folder = call and call.item_folder
        return cls(given, path, folder if folder and trees.is_within(path, folder[0]) else None, [])

    def send_back(self) -> str:
        """Deliver the file, and return its path at the caller's.

        A batch that cannot be pickled whole is pickled again, but the file goes only once.
        """
        if self.folder is not None:  # it has gone with the folder
            return os.path.normpath(os.path.join(self.folder[1], os.path.relpath(self.path, self.folder[0])))
        try:
            tree = trees.Tree(self.path, is_input=False)
            if tree.strays:
                raise ValueError(f"File({self.given!r}) cannot be returned: {sending.stray_links(tree.strays)}")
            if tree.stamp not in self.sent and running.current_call() is running.process_call:
                status, around = os.stat(self.path), os.stat(os.path.dirname(self.path))
                inodes = status.st_ino, status.st_mtime_ns, around.st_ino
                delivery = Delivery(os.urandom(12).hex(), self.given, tree.size, place=self.path, inodes=inodes)
                for failure in filter(None, routes.deliver([routes.Outgoing(delivery, tree)])):
                    raise failure
                self.sent[:] = [tree.stamp]
        except FileNotFoundError:
            raise Missing(f"File({self.given!r}) cannot be returned: {routes.host()} has no {self.path}.") from None
        except (OSError, ValueError) as error:
            kind = (
                InTheWay if isinstance(error, FileExistsError) else NotWritten if isinstance(error, OSError) else Unfit
            )
            raise kind(str(error)) from None
        return self.given
