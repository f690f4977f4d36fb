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


class Credentials(NamedTuple):
    """ssl loads keys only from files, so the key touches the disk encrypted, under a password that never does."""

    pem: bytes
    password: bytes
    certificate: bytes


def make_server(credentials: Credentials | None = None) -> Server:
    """Given credentials, it needs only the standard library."""
    import tempfile

    pem, password, certificate = credentials or make_credentials()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "driver.pem"), "wb") as file:
            file.write(pem)
        context.load_cert_chain(path, password=password)
    return Server(context, certificate)


def make_credentials() -> Credentials:
    import datetime

    # First, as managers.remote.shell does: two threads that enter this circular import at its two ends deadlock.
    import cryptography.hazmat.backends.openssl  # noqa: F401
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hpc-workers driver")])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    certificate = (
        builder.not_valid_before(now).not_valid_after(now + datetime.timedelta(3650)).sign(key, hashes.SHA256())
    )
    password, pem = os.urandom(32).hex().encode(), serialization.Encoding.PEM
    locked = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password))
    return Credentials(
        locked + certificate.public_bytes(pem), password, certificate.public_bytes(serialization.Encoding.DER)
    )
