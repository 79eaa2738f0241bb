"""A throwaway certificate authority."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue(folder):
    """The paths of a new authority's certificate, and of a certificate and key that it signed."""
    folder.mkdir()
    authority, holder = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    pem = serialization.Encoding.PEM
    files = {
        "ca.pem": _certificate(authority, authority).public_bytes(pem),
        "cert.pem": _certificate(holder, authority).public_bytes(pem),
        "key.pem": holder.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def _certificate(key, authority):
    is_authority, now = key is authority, datetime.now(UTC)
    issuer, holder = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("ca", "dask"))
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
    return (
        x509.CertificateBuilder(issuer, issuer if is_authority else holder, key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(hours=2))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signer, critical=False)
        .sign(authority, hashes.SHA256())
    )
