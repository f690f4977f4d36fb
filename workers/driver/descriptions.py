"""Telling whether a manager or a payload is the one that a named cluster or a job was given before."""

import hashlib
import os
from typing import Any

from workers.protocol.parcel import Payload


def of_manager(manager: Any) -> bytes:
    from workers.store.keys import digest_of

    args, options = arguments_of(manager)
    return digest_of((type(manager), args, {name: _sorted(value) for name, value in sorted(options.items())}))


def arguments_of(manager: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the manager's constructor, in a form that means the same in another process."""
    args, given = manager.made_with
    options = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    if options.get("ssh_config"):
        options["ssh_config"] = os.path.abspath(os.path.expanduser(options["ssh_config"]))
    return args, options


def of_payload(payload: Payload) -> str:
    parts = [payload] if isinstance(payload, bytes) else payload.parts
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _sorted(option: Any) -> Any:
    return set(map(repr, option.items())) if isinstance(option, dict) else option
