"""All that a later login needs to find a waiting relay, and to prove that it is the owner's."""

import datetime
import json
from dataclasses import asdict, dataclass, field

from managers.remote import bootstrap
from managers.remote.destination import Destination, Route


@dataclass(frozen=True)
class Claim:
    route: Route
    script: str
    """What starts a Python there."""
    machine: str
    hosts: list[str]
    port: int
    key: str = field(repr=False)

    def bridge(self, patience: float) -> bytes:
        """The program for that login. It gives up a driver that has been cut off for `patience` seconds."""
        place = {"machine": self.machine, "hosts": self.hosts, "port": self.port}
        return bootstrap.program("bridge", **place, key=self.key, patience=patience)

    def to_line(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_line(cls, line: str) -> "Claim":
        fields = json.loads(line)
        route = fields.pop("route")
        command = route["ssh_command"] and tuple(route["ssh_command"])
        return cls(Route(Destination(**route["destination"]), route["config"], command), **fields)


def new_key() -> str:
    """A private key and its certificate as PEM, of a kind that the OpenSSL of an old login node knows."""
    import cryptography.hazmat.backends.openssl  # noqa: F401 - first, for the reason given in `Connector.connect`
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=hpc-workers relay")
    always = datetime.datetime(1971, 1, 1), datetime.datetime(9999, 1, 1)  # Whatever the clocks there say.
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, SHA256())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + certificate.public_bytes(Encoding.PEM)).decode()
