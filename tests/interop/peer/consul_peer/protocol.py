"""The names, type URLs and status codes of the peering protocol."""

import re

import grpc

Code = grpc.StatusCode
GRPC_SERVICE = "hashicorp.consul.internal.peerstream.PeerStreamService"
URL_PREFIX = "type.googleapis.com/hashicorp.consul.internal."
SERVICE = URL_PREFIX + "peerstream.ExportedService"
LIST = URL_PREFIX + "peerstream.ExportedServiceList"
BUNDLE = URL_PREFIX + "peering.PeeringTrustBundle"
ADDRESSES = URL_PREFIX + "peering.PeeringServerAddresses"
KNOWN_URLS = (SERVICE, LIST, BUNDLE, ADDRESSES)
SIDECAR = "-sidecar-proxy"
MIB = 1 << 20
NACK_INVALID, NACK_INTERNAL = 3, 13
UUID_RE = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\Z")


class FatalError(Exception):
    """An error that ends the stream with a gRPC status."""

    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


class Nack(Exception):
    """An error that rejects one Response with a NACK. The stream stays open."""

    def __init__(self, code, text):
        super().__init__(text)
        self.code = code
