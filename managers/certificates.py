"""Throw-away TLS certificates, for the driver, its workers and the relay. No authority vouches for them."""

import datetime
import os


def make(*, locked: bool = True) -> tuple[bytes, bytes, bytes]:
    """A key and its certificate as PEM, the key's password if it is `locked`, and the certificate as DER.

    The key is of a kind that the OpenSSL of an old login node knows.
    """
    # First, as `Connector.connect` does: two threads that enter this circular import at its two ends deadlock.
    import cryptography.hazmat.backends.openssl  # noqa: F401
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=hpc-workers")
    always = datetime.datetime(1971, 1, 1), datetime.datetime(9999, 1, 1)  # whatever the clocks there say
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, hashes.SHA256())
    password, pem = os.urandom(32).hex().encode() if locked else b"", serialization.Encoding.PEM
    lock = serialization.BestAvailableEncryption(password) if locked else serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock)
    return private + certificate.public_bytes(pem), password, certificate.public_bytes(serialization.Encoding.DER)
