"""Everything that is derived from the cluster key, by HKDF with one label per purpose.

Peers speak mutual TLS 1.3. Every holder of a key derives the same Ed25519 certificate, and trusts no other.
"""

import datetime
import os
import ssl
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from blake3 import blake3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import NameOID


class Identity(NamedTuple):
    certificate: str
    private_key: str


def _derive(key: str, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, b"p2pimg/1", purpose.encode()).derive(key.encode())


def _identity(key: str, purpose: str) -> Identity:
    private = Ed25519PrivateKey.from_private_bytes(_derive(key, purpose))
    label = _derive(key, f"{purpose} name")[:8].hex()
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"p2pimg {label}")])
    certificate = (
        x509.CertificateBuilder(name, name, private.public_key(), serial_number=1)
        .not_valid_before(datetime.datetime(1970, 1, 1))  # a wrong clock must not split the cluster
        .not_valid_after(datetime.datetime(9999, 1, 1))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("*")]), critical=False)  # for libtorrent
        .sign(private, None)
    )
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(certificate.public_bytes(pem).decode(), secret.decode())


def _context(protocol: ssl._SSLMethod, own: Identity, trusted: str) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=trusted)
    # The ssl module loads keys only from a path, so it gets a file that has no name on any disk.
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("identity"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        file.write((own.certificate + own.private_key).encode())
        file.seek(0)
        context.load_cert_chain(f"/dev/fd/{file.fileno()}")
    return context


class Keys:
    """Acts with `key`, and also accepts peers that act with one of `accepted`. Construction blocks."""

    def __init__(self, key: str, accepted: Sequence[str] = ()) -> None:
        self._key = key
        self._all = [key, *(other for other in accepted if other != key)]
        self._fingerprint_key = _derive(key, "logins")
        own = _identity(key, "control")
        self.trusted = {_identity(each, "control").certificate for each in self._all}
        self.server = _context(ssl.PROTOCOL_TLS_SERVER, own, "".join(self.trusted))
        self.server.num_tickets = 0
        self.client = _context(ssl.PROTOCOL_TLS_CLIENT, own, "".join(self.trusted))
        self.swarm_identity = _identity(key, "swarm tls")

    def secret(self, purpose: str) -> bytes:
        return _derive(self._key, purpose)

    def accepted_secrets(self, purpose: str) -> list[bytes]:
        return [_derive(key, purpose) for key in self._all]

    def fingerprint(self, *parts: str) -> str:
        """Names a login without revealing it."""
        text = "".join(f"{len(part)}:{part}" for part in parts)
        return blake3(text.encode(errors="surrogatepass"), key=self._fingerprint_key).hexdigest(16)
