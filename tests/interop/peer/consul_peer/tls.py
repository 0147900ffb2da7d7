"""Issues certificates like Consul's, and builds the TLS contexts that use them."""

import datetime
import ssl
import tempfile
import uuid

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


def _pem(cert):
    return cert.public_bytes(serialization.Encoding.PEM).decode()


class CA:
    """A mesh CA whose certificates have the same fields as those of Consul's built-in provider."""

    def __init__(self, trust_domain=None, intermediate=False):
        self.trust_domain = trust_domain or f"{uuid.uuid4()}.consul"
        self._signer = None
        self._signer = self._issue(cn="pri")
        self.root_pem, self._chain = _pem(self._signer[0]), ""
        if intermediate:
            self._signer = self._issue(cn="sec")
            self._chain = _pem(self._signer[0])

    def _issue(self, cn=None, sans=None):
        """Returns (certificate, key). The certificate is a CA if `cn` is given, else a leaf."""
        key = ec.generate_private_key(ec.SECP256R1())
        is_ca = cn is not None
        subject = x509.Name(
            [
                x509.NameAttribute(
                    NameOID.COMMON_NAME,
                    f"{cn}-{uuid.uuid4().hex[:7]}.consul.ca.{self.trust_domain[:8]}.consul",
                )
            ]
            if is_ca
            else []
        )
        issuer, issuer_key = (self._signer[0].subject, self._signer[1]) if self._signer else (subject, key)
        start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(minutes=1)
        sans = sans or [x509.UniformResourceIdentifier(f"spiffe://{self.trust_domain}")]
        builder = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(issuer)
            .public_key(key.public_key())
            .serial_number(7 + uuid.uuid4().int % 10000)
            .not_valid_before(start)
            .not_valid_after(start + datetime.timedelta(days=3650 if is_ca else 3))
            .add_extension(x509.BasicConstraints(is_ca, 0 if cn == "sec" else None), True)
            .add_extension(
                x509.KeyUsage(True, False, not is_ca, not is_ca, not is_ca, is_ca, is_ca, False, False), True
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
            .add_extension(x509.SubjectAlternativeName(sans), not is_ca)
        )
        if not is_ca:
            builder = builder.add_extension(
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]),
                False,
            )
        return builder.sign(issuer_key, hashes.SHA256()), key

    def server_context(self, dns_name, datacenter):
        cert, key = self._issue(
            sans=[
                x509.DNSName(dns_name),
                x509.UniformResourceIdentifier(f"spiffe://{self.trust_domain}/agent/server/dc/{datacenter}"),
            ]
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        with tempfile.NamedTemporaryFile("w") as f:  # ssl can only load keys from a file
            f.write(
                _pem(cert)
                + self._chain
                + key.private_bytes(
                    serialization.Encoding.PEM,
                    serialization.PrivateFormat.PKCS8,
                    serialization.NoEncryption(),
                ).decode()
            )
            f.flush()
            context.load_cert_chain(f.name)
        return context


def client_context(roots):
    """Returns a context that verifies as Go does: against `roots` only, and by DNS SAN only. It
    presents no client certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.hostname_checks_common_name = False
    context.load_verify_locations(cadata="\n".join(roots))
    context.set_alpn_protocols(["h2"])
    return context
