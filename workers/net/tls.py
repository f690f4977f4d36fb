"""TLS 1.3 with a throw-away certificate. No authority vouches for it: the cookie proofs do, since they cover it."""

import os
import ssl
from typing import NamedTuple


class Server(NamedTuple):
    context: ssl.SSLContext
    certificate: bytes


def client_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


Credentials = tuple[bytes, bytes, bytes]
"""A key with its certificate, the key's password, and the certificate alone, from `managers.certificates.make`."""


def make_server(credentials: Credentials) -> Server:
    """The server's TLS context and certificate.

    `ssl` loads keys only from files, so the key touches the disk encrypted, under a password that never does.
    """
    import tempfile

    pem, password, certificate = credentials
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "driver.pem"), "wb") as file:
            file.write(pem)
        context.load_cert_chain(path, password=password)
    return Server(context, certificate)
