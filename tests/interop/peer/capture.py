"""Writes the test vectors in tests/data/peer by recording a session between two Python peers.

`far` accepts and `east` dials, and both export catalog.json. far/ and east/ hold the messages that
each side sent. expected/ holds what our implementation should send in east's place: east's messages
without the made-up fields that imitate a newer Consul.
"""

import json
from pathlib import Path

from consul_peer import CA, Acceptor, Dialer, Stream, decode, encode, message_of

DATA = Path(__file__).resolve().parents[2] / "data" / "peer"
FAR = "11111111-1111-4111-8111-111111111111.consul"
EAST = "22222222-2222-4222-8222-222222222222.consul"


def save(name, content):
    path = DATA / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)


def name_of(kind, body):
    """Returns the file name under which a stream message is saved."""
    if kind == "response":
        return body["ResourceID"]
    if kind != "request":
        return kind
    purpose = "nack" if body["Error"] else "ack" if body["ResponseNonce"] else "subscribe"
    return f"{purpose}-{message_of(body['ResourceURL'])}"


def save_expected(name, response):
    layout = message_of(response["ResourceURL"])
    payload = decode(layout, response["Resource"]["value"])
    if "RootPEMs" in payload:
        payload["RootPEMs"] = ["ROOT"]  # A cluster under test makes its own.
    save(f"expected/{name}.bin", encode(layout, payload))


class RecordingAcceptor(Acceptor):
    def _exchange(self, raw, context):
        reply = super()._exchange(raw, context)
        save("east/exchange.bin", raw)
        save("far/exchange.bin", reply)
        return reply


def record_streams():
    """Patches `Stream.send` to save every message that either peer sends."""
    send = Stream.send

    def recording(stream, message):
        raw = encode("ReplicationMessage", message)
        kind, body = next(item for item in decode("ReplicationMessage", raw).items() if item[1] is not None)
        name = name_of(kind, body)
        if stream.peer.dials and kind == "response":
            save_expected(name, body)
        else:
            save(f"{'east' if stream.peer.dials else 'far'}/{name}.bin", raw)
        if kind == "open":
            body["Remote"]["Locality"] = None
            save("expected/open.bin", encode("ReplicationMessage", {"open": body}))
        send(stream, message)

    Stream.send = recording


def settle(*peers):
    """Waits until each peer has imported `web` and the bundle, and has a reply to all that it sent."""
    for peer in peers:
        assert peer.wait(lambda p=peer: p.services.get("web") and p.bundle)
    for peer in peers:
        assert peer.wait(lambda p=peer: p.stream.sent.keys() == p.stream.replies.keys())


def main():
    record_streams()
    catalog = json.loads((DATA / "catalog.json").read_text())
    with RecordingAcceptor(name="east", datacenter="far-dc", ca=CA(FAR)) as far:
        token = far.token()
        save("far/token.txt", token.encode())
        with Dialer(token, name="far", datacenter="east", ca=CA(EAST)) as east:
            # Each side's first reply is for the synthetic sidecar proxy service. Make it a NACK, so
            # that one is recorded.
            for peer in (far, east):
                peer.publish(gateways=catalog["gateways"])
                peer.export("web", catalog["web"], mesh=True)
                peer.nack_next = 1
            east.connect()
            settle(far, east)
            far.stream.heartbeat()
            far.terminate()
            assert east.wait(lambda: east.state == "TERMINATED")
            assert not far.violations and not east.violations


if __name__ == "__main__":
    main()
