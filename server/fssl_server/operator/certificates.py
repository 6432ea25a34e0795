"""A federation's certificate authority, as a folder: authority/, server/, operator/ and clients/ID/."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fssl_common.errors import SettingsError, unknown_name
from fssl_common.runtime.files import write_atomically
from fssl_common.wire.ids import checked_id
from fssl_common.wire.tls import AUTHORITY_FILE, BARRED_FILE, CERTIFICATE_FILE, KEY_FILE, Role, read_barred

REQUEST_FILE = "request.pem"
AUTHORITY_DAYS = 3650
DEFAULT_DAYS = 365
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
_PEM = serialization.Encoding.PEM

PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey


class Authority:
    def __init__(self, root: Path) -> None:
        self.root = root
        home = root / "authority"
        if not self.exists(root):
            raise SettingsError(f"{root} holds no authority. Make one with `fssl certs init`.")
        self._certificate = _read_certificate(home / CERTIFICATE_FILE)
        self._key = _read_key(home / KEY_FILE)

    @staticmethod
    def exists(root: Path) -> bool:
        return (root / "authority" / CERTIFICATE_FILE).exists()

    @classmethod
    def create(cls, root: Path) -> "Authority":
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = _own_key(root / "authority")
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fssl authority")])
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = (
            _builder(name, name, key.public_key(), AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
            .sign(key, hashes.SHA256())
        )
        write_atomically(root / "authority" / CERTIFICATE_FILE, certificate.public_bytes(_PEM))
        return cls(root)

    def folder(self, role: Role, name: str) -> Path:
        if role == name:
            return self.root / role
        return self.root / f"{role}s" / checked_id(name)

    def has(self, role: Role, name: str) -> bool:
        return (self.folder(role, name) / CERTIFICATE_FILE).exists()

    def add(self, role: Role, name: str, days: int = DEFAULT_DAYS) -> Path:
        self._check_free(role, name)
        return self._issue(role, name, _own_key(self.folder(role, name)).public_key(), days)

    def renew(self, role: Role, name: str, days: int = DEFAULT_DAYS) -> Path:
        """For the same key, so it also serves a site that keeps its key to itself."""
        if not self.has(role, name):
            raise SettingsError(f"{self.root} has no {role} {name}.")
        certificate = _read_certificate(self.folder(role, name) / CERTIFICATE_FILE)
        return self._issue(role, name, _strong(certificate.public_key()), days)

    def certify_server(self, hosts: Iterable[str], days: int = DEFAULT_DAYS) -> Path:
        """Makes or renews the server's certificate. It keeps the names that it has."""
        folder = self.folder("server", "server")
        names = [host_name(host) for host in (*LOCAL_HOSTS, *hosts)]
        if self.has("server", "server"):
            extensions = _read_certificate(folder / CERTIFICATE_FILE).extensions
            names += extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return self._issue("server", "server", _own_key(folder).public_key(), days, list(dict.fromkeys(names)))

    def sign_request(self, path: Path, client: str, days: int = DEFAULT_DAYS) -> Path:
        """Only the key is taken from the request. The id and the role are the operator's to give."""
        try:
            request = x509.load_pem_x509_csr(path.read_bytes())
        except ValueError as error:
            raise SettingsError(f"{path} is not a certificate request in PEM.") from error
        if not request.is_signature_valid:
            raise SettingsError(f"{path} is not signed by the key that it holds.")
        self._check_free("client", client)
        return self._issue("client", client, _strong(request.public_key()), days)

    def _check_free(self, role: Role, name: str) -> None:
        if self.has(role, name):
            raise SettingsError(f"The {role} {name} exists. `fssl certs renew` extends its certificate.")

    def _issue(
        self, role: Role, name: str, key: PublicKey, days: int, hosts: list[x509.GeneralName] | None = None
    ) -> Path:
        subject = x509.Name(
            [
                x509.NameAttribute(NameOID.COMMON_NAME, name),
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            ]
        )
        # The server calls itself for health checks. Nobody else can pose as the server.
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * (role == "server")
        builder = (
            _builder(subject, self._certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        folder = self.folder(role, name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / AUTHORITY_FILE, self._certificate.public_bytes(_PEM))
        write_atomically(folder / CERTIFICATE_FILE, builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
        return folder


def write_request(folder: Path, client: str) -> Path:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, checked_id(client))])
    request = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(_own_key(folder), hashes.SHA256())
    write_atomically(folder / REQUEST_FILE, request.public_bytes(_PEM))
    return folder / REQUEST_FILE


def set_barred(folder: Path, names: Iterable[str], barred: bool) -> Path:
    """`folder` is the server's, or the authority's whole folder."""
    server = folder if (folder / CERTIFICATE_FILE).exists() else folder / "server"
    if not (server / CERTIFICATE_FILE).exists():
        raise SettingsError(f"{folder} holds no server certificate. Give the server's --tls folder as --dir.")
    changed = {checked_id(name) for name in names}
    issued = {path.name for path in folder.glob("*s/*")} | {"operator"}
    if server != folder and (strangers := changed - issued - read_barred(server)):
        raise unknown_name("id", min(strangers), issued)
    everyone = read_barred(server) | changed if barred else read_barred(server) - changed
    write_atomically(server / BARRED_FILE, "".join(f"{name}\n" for name in sorted(everyone)).encode())
    return server / BARRED_FILE


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host or not host.isascii() or any(char in host for char in ":/ "):
            raise SettingsError(f"{host!r} is no host name or IP address. Give it without a port.") from None
        return x509.DNSName(host)


def _builder(subject: x509.Name, issuer: x509.Name, key: PublicKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    valid = now - timedelta(days=1), now + timedelta(days=days)  # Another site's clock may be behind.
    builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), *valid)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _own_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    """An existing key is never replaced."""
    path = folder / KEY_FILE
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = ec.generate_private_key(ec.SECP256R1())
        pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_atomically(path, pem, 0o600)
    return _read_key(path)


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"{path} is not an unencrypted key in PEM.") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise SettingsError(f"{path} is not an elliptic-curve key.")
    return key


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError as error:
        raise SettingsError(f"{path} is not a certificate in PEM.") from error


def _strong(key: object) -> PublicKey:
    if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1):
        return key
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048:
        return key
    raise SettingsError("The key must be on the curve P-256, or RSA with at least 2,048 bits.")
