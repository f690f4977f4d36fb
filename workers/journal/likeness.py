"""Digests by which work that is submitted again under its name is recognised. They are stored, so keep them."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from workers.journal import keys, values
from workers.protocol.parcel import Payload
from workers.serialize.by_value import importable


def of_function(f: Callable[..., Any], items: Sequence[Any]) -> str:
    """With the functions that are among its arguments."""
    passed = [code for code in code_in(items) if not importable(code)]
    own, *others = (keys.fingerprint(code, with_data=True) for code in (f, *passed))
    return (keys.key_of((own, set(others))) if others else own).hex()


def of_arguments(kind: str, seed: int | None, items: Sequence[Any]) -> str:
    try:
        return keys.key_of((kind, seed, list(items))).hex()
    except Exception:  # too deep, or of a type that only cloudpickle knows
        return hashlib.sha256(values.dumps((kind, seed, items))).hexdigest()


def code_in(items: Sequence[Any]) -> list[Any]:
    try:
        return keys.code_within(list(items))
    except Exception:  # then the digest of the arguments is that of their pickle, which holds the code
        return []


def of_manager(manager: Any) -> bytes:
    return keys.of_data((type(manager), arguments_of(manager)))


def arguments_of(manager: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those of its constructor, in a form that means the same in another process."""
    args, given = manager.made_with
    options = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    if options.get("ssh_config"):
        options["ssh_config"] = os.path.abspath(os.path.expanduser(options["ssh_config"]))
    return args, options


def of_payload(payload: Payload) -> str:
    parts = [payload] if isinstance(payload, bytes) else payload.parts
    return hashlib.sha256(b"".join(parts)).hexdigest()
