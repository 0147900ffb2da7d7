"""A hand-written protobuf codec, so that the peer shares no code with the implementation under test."""

# Each field is written as "number name [type]". The default type is string, *T is a repeated T, and
# %T is a map from string to T.
_LAYOUT = {
    "ExchangeSecretRequest": "1 PeerID, 2 EstablishmentSecret",
    "ExchangeSecretResponse": "1 StreamSecret",
    "ReplicationMessage": "1 open Open, 2 request Request, 3 response Response, "
    "4 terminated Empty, 5 heartbeat Empty",
    "Empty": "",
    "Open": "1 PeerID, 2 StreamSecretID, 3 Remote RemoteInfo",
    "RemoteInfo": "1 Partition, 2 Datacenter, 3 Locality Locality",
    "Locality": "1 Region, 2 Zone",
    "Request": "1 PeerID, 2 ResponseNonce, 3 ResourceURL, 5 Error Status",
    "Status": "1 code int, 2 message, 3 details *Any",
    "Response": "1 Nonce, 2 ResourceURL, 3 ResourceID, 4 Resource Any, 5 operation int",
    "Any": "1 type_url, 2 value bytes",
    "LeaderAddress": "1 address",
    "ExportedServiceList": "1 Services *string",
    "ExportedService": "1 Nodes *CheckServiceNode",
    "PeeringTrustBundle": "1 TrustDomain, 2 PeerName, 3 Partition, 4 RootPEMs *string, "
    "5 ExportedPartition, 6 CreateIndex uint, 7 ModifyIndex uint",
    "PeeringServerAddresses": "1 Addresses *string",
    "CheckServiceNode": "1 Node Node, 2 Service NodeService, 3 Checks *HealthCheck",
    "Node": "1 ID, 2 Node, 3 Address, 4 Datacenter, 5 TaggedAddresses %string, 6 Meta %string, "
    "7 RaftIndex RaftIndex, 8 Partition, 9 PeerName, 10 Locality Locality",
    "NodeService": "1 Kind, 2 ID, 3 Service, 4 Tags *string, 5 Address, 6 Meta %string, 7 Port int, "
    "8 Weights Weights, 9 EnableTagOverride bool, 11 Proxy ConnectProxyConfig, "
    "12 Connect ServiceConnect, 13 LocallyRegisteredAsSidecar bool, "
    "14 RaftIndex RaftIndex, 15 TaggedAddresses %ServiceAddress, "
    "16 EnterpriseMeta EnterpriseMeta, 17 SocketPath, 18 PeerName, 19 Locality Locality",
    "ServiceAddress": "1 Address, 2 Port int",
    "Weights": "1 Passing int, 2 Warning int",
    "ConnectProxyConfig": "1 DestinationServiceName, 2 DestinationServiceID",
    "ServiceConnect": "1 Native bool, 4 PeerMeta PeeringServiceMeta",
    "PeeringServiceMeta": "1 SNI *string, 2 SpiffeID *string, 3 Protocol",
    "HealthCheck": "1 Node, 2 CheckID, 3 Name, 4 Status, 5 Notes, 6 Output, 7 ServiceID, 8 ServiceName, "
    "11 RaftIndex RaftIndex, 13 EnterpriseMeta EnterpriseMeta, 17 PeerName",
    "EnterpriseMeta": "1 Namespace, 2 Partition",
    "RaftIndex": "1 CreateIndex uint, 2 ModifyIndex uint",
}
_ZERO = {"string": "", "bytes": b"", "int": 0, "uint": 0, "bool": False}
_VARINTS = ("int", "uint", "bool")


def _build_schema():
    schema = {}
    for message, text in _LAYOUT.items():
        schema[message] = {}
        for item in filter(None, text.split(", ")):
            number, name, kind = (item.split() + ["string"])[:3]
            shape = kind[0] if kind[0] in "*%" else ""
            kind = kind.lstrip("*%")
            if shape == "%":
                entry = kind.title() + "Pair"
                schema[entry] = {1: ("key", "", "string"), 2: ("value", "", kind)}
                kind = entry
            schema[message][int(number)] = (name, shape, kind)
    return schema


SCHEMA = _build_schema()


class DecodeError(ValueError):
    pass


def _varint(n):
    n &= (1 << 64) - 1
    out = bytearray()
    while n > 127:
        out.append(n & 127 | 128)
        n >>= 7
    return bytes(out) + bytes([n])


def _field(number, kind, value):
    if kind in _VARINTS:
        return _varint(number << 3) + _varint(int(value))
    body = value.encode() if kind == "string" else value if kind == "bytes" else encode(kind, value)
    return _varint(number << 3 | 2) + _varint(len(body)) + body


# One field of each wire type, with numbers that no version of Consul uses. They imitate fields that
# a newer Consul might add, which the other side must ignore.
UNKNOWN_FIELDS = (
    _field(90, "string", "from a later version")
    + _field(91, "int", 7)
    + _varint(92 << 3 | 1)
    + bytes(8)
    + _varint(93 << 3 | 5)
    + bytes(4)
)


def encode(message, value):
    """Encodes the dict `value` as `message`. Bytes under the key "_extra" are appended unchanged."""
    out = []
    for number, (name, shape, kind) in SCHEMA[message].items():
        field_value = value.get(name)
        if field_value is None:
            continue
        if shape == "*":
            out += [_field(number, kind, item) for item in field_value]
        elif shape == "%":
            out += [_field(number, kind, {"key": k, "value": field_value[k]}) for k in sorted(field_value)]
        elif kind not in _ZERO or field_value:
            out.append(_field(number, kind, field_value))
    return b"".join(out) + value.get("_extra", b"")


def _read_varint(data, offset):
    n = 0
    for shift in range(0, 70, 7):
        if offset >= len(data):
            break
        n |= (data[offset] & 127) << shift
        offset += 1
        if data[offset - 1] < 128:
            return n, offset
    raise DecodeError("bad varint")


def decode(message, data):
    """Decodes `data` as `message`. The result has every field, and an absent sub-message is None."""
    fields = SCHEMA[message]
    out = {
        name: [] if shape == "*" else {} if shape == "%" else _ZERO.get(kind)
        for name, shape, kind in fields.values()
    }
    offset = 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        number, wire_type = tag >> 3, tag & 7
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise DecodeError("bad tag")
        if wire_type == 0:
            field_value, offset = _read_varint(data, offset)
        else:
            size, offset = (
                _read_varint(data, offset) if wire_type == 2 else (8 if wire_type == 1 else 4, offset)
            )
            if offset + size > len(data):
                raise DecodeError("truncated field")
            field_value, offset = data[offset : offset + size], offset + size
        if number not in fields:
            continue
        name, shape, kind = fields[number]
        if wire_type != (0 if kind in _VARINTS else 2):
            continue  # a known number with the wrong wire type counts as unknown
        if kind == "string":
            try:
                field_value = field_value.decode()
            except UnicodeDecodeError:
                raise DecodeError(f"{message}.{name} is not UTF-8") from None
        elif kind == "int":
            field_value = (field_value + (1 << 31)) % (1 << 32) - (1 << 31)
        elif kind == "bool":
            field_value = bool(field_value)
        elif kind not in _ZERO:
            field_value = decode(kind, field_value)
        if shape == "*":
            out[name].append(field_value)
        elif shape == "%":
            out[name][field_value["key"]] = field_value["value"]
        else:
            out[name] = field_value
    return out


def message_of(url):
    """Returns the message name at the end of a type URL."""
    return url.rsplit(".", 1)[1]
