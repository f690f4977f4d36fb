"""An item's value or exception, as the body of a record."""

import pickle
import zlib
from typing import Any

import msgpack

from workers.errors import CallTimeout
from workers.serialize import failures
from workers.store import values
from workers.store.records import Writer

_LONGEST_MESSAGE = 1000


def append(file: Writer, item: int, body: bytes) -> list[int]:
    """Append an item's body to a .values file. Returns the `value` of its `Outcome`."""
    return [file.append([(item, body)]) - len(body), len(body), zlib.crc32(body)]


def dumps_value(value: object, place: str) -> bytes:
    try:
        return values.dumps(value)
    except Exception as error:
        raise failures.payload_error("The result", f"pickled on {place}", error) from error


def loads_value(body: bytes, what: str) -> Any:
    try:
        return pickle.loads(body)
    except Exception as error:
        raise failures.payload_error(what, "loaded", error) from error


def timeout_error(seconds: float, place: str) -> CallTimeout:
    return CallTimeout(f"The call ran past its timeout of {seconds:g} s on {place}, and was stopped.")


def dumps_error(error: BaseException, place: str) -> tuple[str, bytes]:
    """A short message for an error, and its record's body.

    Name, text and traceback stand beside the pickle, which may not load.
    """
    name, text, trace = failures.portray(error, place)
    pickled = bytes(failures.dumps_faithfully(error, values.dumps).parts[0])
    body = msgpack.packb([name, text, trace, pickled], unicode_errors="backslashreplace")
    return (f"{name}: {text}" if text else name)[:_LONGEST_MESSAGE], body


def loads_error(body: bytes) -> Exception:
    name, text, trace, pickled = msgpack.unpackb(body)[:4]
    return failures.rebuild(name, text, trace, pickled)
