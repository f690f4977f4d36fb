"""The worker's side of `include=`: packages go in the cache, and data files in the working folder."""

import contextlib
import os
from collections.abc import Collection, Mapping

from workers.shipping import cache
from workers.shipping.cache import Files


def is_in_place(digests: Mapping[str, str]) -> bool:
    """Whether the working folder already has each of these files, going by `cache.digest` of that file alone."""
    contents = ((path, cache.read(path)) for path in digests)
    return all(content is not None and cache.digest({path: content}) == digests[path] for path, content in contents)


def place(files: Files, *, executable: Collection[str] = (), optional: Collection[str] = ()) -> None:
    """Put files in the working folder. Only one that was placed here earlier, and is unchanged, is ever replaced.

    Args:
        optional: files that are left out, rather than refused, when the user has one of that name.

    Raises:
        FileExistsError: the user has a different file of that name. Nothing has been written.
        OSError: the folder cannot be written.
    """
    receipts = os.path.join(next(cache.private_folders()), "placed")
    wanted = []
    for path, content in files.items():
        target = os.path.abspath(path)
        taken = os.path.lexists(target)  # before reading, as another worker may be placing it
        if (present := cache.read(target) if taken else None) == content:
            continue
        if not taken or (present is not None and os.path.exists(_receipt(receipts, target, present))):
            wanted.append((path, target))
        elif path not in optional:
            raise FileExistsError(
                f"include= does not overwrite {target}, which differs from the driver's {path}. Remove it, or give the"
                " workers another folder with cwd=."
            )
    for path, target in wanted:
        with contextlib.suppress(OSError):  # without one, the file is merely never replaced
            cache.write(_receipt(receipts, target, files[path]), b"")
        try:
            cache.write(target, files[path], 0o700 if path in executable else 0o600)
        except OSError as error:
            raise OSError(
                f"include= cannot write {target}: {error.strerror}. Give the workers a writable folder with cwd=."
            ) from None


def _receipt(receipts: str, target: str, content: bytes) -> str:
    return os.path.join(receipts, cache.digest({target: content}))
