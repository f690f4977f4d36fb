"""How a worker and a driver come to trust each other. Nothing is unpickled before this ends.

    worker -> driver   preamble: magic, protocol version, nonce
    driver -> worker   preamble
    (TLS starts, with the driver as the server whichever side dialled)
    worker -> driver   hello: which cookie, its proof, versions, who the worker is
    driver -> worker   verdict: its own proof, versions, a salt

A proof covers the sender's role, both nonces and the certificate, so it cannot be replayed, reflected or relayed.

Both derive the session's secret from the cookie and the salt. A later link of that session does the same handshake
with the secret in place of the cookie.
"""

import hashlib
import hmac
import os
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from workers.protocol.codec import pack, unpack
from workers.protocol.frames import ProtocolError
from workers.version import VERSION

MAGIC = b"HPCWORKR"
PROTOCOL = 1
PREAMBLE = struct.Struct("!8sH32s")
LENGTH = struct.Struct("!I")
MAX_MESSAGE = 4096


class Refused(Exception):
    """The peer speaks this protocol but cannot be worked with. The text is for the user."""

    def __init__(
        self, text: str, *, reply: bytes = b"", cookie_name: bytes | None = None, unknown_name: bytes = b""
    ) -> None:
        super().__init__(text)
        self.reply = reply
        """The bytes to send before closing, so that the other side can say why too."""
        self.cookie_name = cookie_name
        """The name of the worker's cookie, if the worker did prove it."""
        self.unknown_name = unknown_name
        """The name of the cookie that the worker claimed and did not prove."""


class Versions(NamedTuple):
    library: str
    python: str

    @classmethod
    def here(cls) -> "Versions":
        return cls(VERSION, f"{sys.version_info.major}.{sys.version_info.minor}")


class WorkerIdentity(NamedTuple):
    """What a worker says of itself."""

    host: str
    executable: str
    job: str | None
    slot: int | None
    siblings: int
    """How many workers this worker's Python forked, itself included."""


_IDENTITY_TYPES = (str, str, str | None, int | None, int)


def cookie_name(cookie: str) -> bytes:
    """A digest that tells the driver which cookie is meant, and nobody what it is."""
    return hashlib.sha256(b"name" + cookie.encode()).digest()[:16]


def message_length(header: bytes) -> int:
    length: int = LENGTH.unpack(header)[0]
    if length > MAX_MESSAGE:
        raise ProtocolError(f"it announced {length} bytes, and a handshake message has at most {MAX_MESSAGE}")
    return length


class _Side:
    role: str
    session_secret: str
    """The secret for the session's later links. It is set once the other side has proved itself."""

    def __init__(self) -> None:
        self._nonces = {self.role: os.urandom(32)}

    def preamble(self) -> bytes:
        return PREAMBLE.pack(MAGIC, PROTOCOL, self._nonces[self.role])

    def read_preamble(self, data: bytes) -> None:
        magic, protocol, nonce = PREAMBLE.unpack(data)
        if magic != MAGIC:
            raise ProtocolError("it is not hpc-workers")
        other = "driver" if self.role == "worker" else "worker"
        if protocol != PROTOCOL:
            spoken = {self.role: PROTOCOL, other: protocol}
            raise Refused(
                f"the protocol versions differ: the driver speaks {spoken['driver']} and the worker {spoken['worker']}."
                " Install the same hpc-workers on both.",
                reply=self.preamble(),
            )
        self._nonces[other] = nonce

    def _proof(self, cookie: str, role: str, certificate: bytes) -> bytes:
        statement = pack((role, self._nonces["driver"], self._nonces["worker"], certificate))
        return hmac.digest(cookie.encode(), statement, "sha256")

    def _agree_on_secret(self, cookie: str, salt: bytes) -> None:
        """Derive the session's secret. TLS hides the salt, so another holder of the cookie cannot work it out."""
        self.session_secret = self._proof(cookie, "session", salt).hex()


class WorkerSide(_Side):
    role = "worker"

    def __init__(self, cookie: str, identity: WorkerIdentity) -> None:
        super().__init__()
        self._cookie = cookie
        self._identity = identity

    def hello(self, certificate: bytes) -> bytes:
        proof = self._proof(self._cookie, "worker", certificate)
        return _message(cookie_name(self._cookie), proof, *Versions.here(), *self._identity)

    def read_verdict(self, data: bytes, certificate: bytes) -> None:
        proof, library, python = _fields(data, (bytes, str, str))
        if not proof:
            raise Refused("wrong cookie: the driver does not know this cookie, or its launch is over.")
        if not hmac.compare_digest(proof, self._proof(self._cookie, "driver", certificate)):
            raise Refused("wrong cookie: what answered could not prove that it is the driver.")
        if mismatch := _mismatch(Versions(library, python), Versions.here(), self._identity):
            raise Refused(mismatch)
        self._agree_on_secret(self._cookie, _fields(data, (bytes, str, str, bytes))[-1])


class DriverSide(_Side):
    role = "driver"

    def read_hello(
        self, data: bytes, certificate: bytes, cookies: Callable[[bytes], str | None]
    ) -> tuple[bytes, WorkerIdentity, bytes]:
        """Returns the cookie's name, the worker's identity, and the verdict to send."""
        name, proof, library, python, *rest = _fields(data, (bytes, bytes, str, str, *_IDENTITY_TYPES))
        cookie = cookies(name)
        if cookie is None or not hmac.compare_digest(proof, self._proof(cookie, "worker", certificate)):
            raise Refused(
                "wrong cookie: it is not the cookie of any live launch.", reply=_message(b"", "", ""), unknown_name=name
            )
        identity = WorkerIdentity(*rest)
        self._agree_on_secret(cookie, salt := os.urandom(32))
        verdict = _message(self._proof(cookie, "driver", certificate), *Versions.here(), salt)
        if mismatch := _mismatch(Versions.here(), Versions(library, python), identity):
            raise Refused(mismatch, reply=verdict, cookie_name=name)
        return name, identity, verdict


def _mismatch(driver: Versions, worker: Versions, identity: WorkerIdentity) -> str | None:
    where = f"{identity.executable} on {identity.host}"
    if driver.python != worker.python:
        return (
            f"the Python versions differ: the driver runs {driver.python} and the worker {worker.python} ({where})."
            f" Functions travel as bytecode, so give the workers a Python {driver.python} with python= or setup=,"
            " or have one built with packages='same'."
        )
    if driver.library != worker.library:
        return (
            f"the hpc-workers versions differ: the driver has {driver.library} and the worker {worker.library}"
            f" ({where}). Install {driver.library} there."
        )
    return None


def _message(*fields: object) -> bytes:
    body = pack(fields)
    return LENGTH.pack(len(body)) + body


def _fields(data: bytes, types: tuple[Any, ...]) -> tuple[Any, ...]:
    fields = unpack(data)
    # Extra fields are let through, so that a later version is told that it is one.
    if not isinstance(fields, tuple) or len(fields) < len(types) or not all(map(isinstance, fields, types)):
        raise ProtocolError("its handshake message is malformed")
    return fields[: len(types)]
