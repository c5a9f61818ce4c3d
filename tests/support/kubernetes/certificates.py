"""A throwaway certificate authority."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_SIGNS_CERTIFICATES = x509.KeyUsage(*[False] * 5, True, True, False, False)


class Authority:
    def __init__(self, folder):
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=test-authority")
        extensions = [x509.BasicConstraints(ca=True, path_length=None), _SIGNS_CERTIFICATES]
        self.certificate, self.key = self._sign("authority", self._name, self._key, extensions)

    def issue(self, name, subject, addresses=(), hosts=()):
        """The paths of a new certificate and its key. `subject` is as in `CN=admin,O=group`."""
        names = [x509.IPAddress(ipaddress.ip_address(each)) for each in addresses]
        names += map(x509.DNSName, hosts)
        extensions = [x509.SubjectAlternativeName(names)] if names else []
        key = ec.generate_private_key(ec.SECP256R1())
        return self._sign(name, x509.Name.from_rfc4514_string(subject), key, extensions)

    def _sign(self, name, subject, key, extensions):
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(hours=1),
            now + timedelta(days=2),
        )
        identifiers = [  # Python 3.13 verifies strictly, and wants these
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in extensions + identifiers:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        certificate_file, key_file = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        certificate_file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(pem))
        key_file.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain)
        )
        return certificate_file, key_file
