"""A party's TLS folder, and who a certificate says its holder is."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import NameOID

from fssl_common.errors import SettingsError

AUTHORITY_FILE = "ca.pem"
CERTIFICATE_FILE = "cert.pem"
KEY_FILE = "key.pem"
BARRED_FILE = "barred.txt"

Role = Literal["server", "client", "operator"]


@dataclass(frozen=True)
class Holder:
    name: str
    role: str


@lru_cache(maxsize=4096)
def holder_of(certificate_pem: bytes) -> Holder:
    subject = x509.load_pem_x509_certificate(certificate_pem).subject

    def attribute(oid: x509.ObjectIdentifier) -> str:
        return next((str(found.value) for found in subject.get_attributes_for_oid(oid)), "")

    return Holder(attribute(NameOID.COMMON_NAME), attribute(NameOID.ORGANIZATIONAL_UNIT_NAME))


@dataclass(frozen=True)
class Credentials:
    authority: bytes
    certificate: bytes
    key: bytes

    @property
    def holder(self) -> Holder:
        return holder_of(self.certificate)


def read_credentials(folder: Path, *roles: Role) -> Credentials:
    """Checks here what a failed handshake would not explain."""
    names = (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)
    if missing := [name for name in names if not (folder / name).exists()]:
        raise SettingsError(f"{folder} lacks {', '.join(missing)}. Give one party's folder from `fssl certs`.")
    credentials = Credentials(*((folder / name).read_bytes() for name in names))
    try:
        certificate = x509.load_pem_x509_certificate(credentials.certificate)
        authority = x509.load_pem_x509_certificate(credentials.authority)
        key = load_pem_private_key(credentials.key, password=None)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"{folder} holds a file that is not unencrypted PEM: {error}") from error
    where = folder / CERTIFICATE_FILE
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature) as error:
        raise SettingsError(f"{where} was not signed by the authority in {AUTHORITY_FILE}.") from error
    if key.public_key() != certificate.public_key():
        raise SettingsError(f"{where} does not belong to the key beside it.")
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise SettingsError(f"{where} expired on {certificate.not_valid_after_utc:%F}. Have it renewed.")
    if credentials.holder.role not in roles:
        raise SettingsError(f"{where} is for the role {credentials.holder.role!r}, not {' or '.join(roles)}.")
    return credentials


def read_barred(folder: Path) -> frozenset[str]:
    path = folder / BARRED_FILE
    return frozenset(path.read_text("utf-8-sig", "replace").split()) if path.exists() else frozenset()
