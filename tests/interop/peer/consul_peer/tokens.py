"""Encodes and parses peering tokens, and validates the addresses in them."""

import base64
import ipaddress
import json
import re

from cryptography import x509


class TokenError(ValueError):
    pass


def split_address(address):
    match = re.fullmatch(r"(?:\[([^\]]*)\]|([^:\[\]]*)):(\d+)", address)
    if not match or not 1 <= int(match[3]) <= 65535:
        raise TokenError(f"not a host:port address: {address!r}")
    return match[1] or match[2] or "", int(match[3])


def require_loopback(host):
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback:
        raise TokenError(f"will not dial {host!r}: only loopback addresses are used in tests")


def encode_token(fields):
    return base64.b64encode(json.dumps(fields, separators=(",", ":")).encode()).decode()


def parse_token(text):
    """Decode and validate as a Consul dialer does. Unset lists come back as []."""
    try:
        raw = json.loads(base64.b64decode(re.sub(r"[\r\n]", "", text), validate=True))
        raw = {k.lower(): v for k, v in raw.items()}
    except (ValueError, AttributeError) as e:
        raise TokenError(f"token is not padded standard base64 of a JSON object: {e}") from None
    token = {}
    for key, kind in (
        ("CA", list),
        ("ManualServerAddresses", list),
        ("ServerAddresses", list),
        ("ServerName", str),
        ("PeerID", str),
        ("EstablishmentSecret", str),
        ("Remote", dict),
    ):
        v = token[key] = kind() if raw.get(key.lower()) is None else raw[key.lower()]
        if not isinstance(v, kind) or kind is list and not all(isinstance(x, str) for x in v):
            raise TokenError(f"{key} has the wrong JSON type")
    for pem in token["CA"]:
        try:
            x509.load_pem_x509_certificate(pem.encode())
        except ValueError:
            raise TokenError("a CA entry is not a certificate") from None
    addresses = token["ManualServerAddresses"] + token["ServerAddresses"]
    if not addresses:
        raise TokenError("no addresses")
    for address in addresses:
        split_address(address)
    if token["CA"] and not token["ServerName"]:
        raise TokenError("CA without ServerName")
    if not token["PeerID"]:
        raise TokenError("no PeerID")
    return token
