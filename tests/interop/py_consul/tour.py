"""Uses py-consul on the server at CONSUL_HTTP_ADDR, with the management token in CONSUL_HTTP_TOKEN."""

import base64
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from consul import Check, Consul
from consul.exceptions import ACLPermissionDenied, ClientError, ConsulException

HOST, PORT = os.environ.pop("CONSUL_HTTP_ADDR").split(":")
MANAGEMENT = os.environ.pop("CONSUL_HTTP_TOKEN")


def connect(token=MANAGEMENT):
    return Consul(host=HOST, port=int(PORT), token=token)


def same(found, wanted):
    assert found == wanted, f"{found!r} is not {wanted!r}"


def becomes(read, wanted):
    deadline = time.monotonic() + 30
    while (found := read()) != wanted and time.monotonic() < deadline:
        time.sleep(0.02)
    same(found, wanted)


@contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} with {words!r}")


def column(reply, name):
    return [item[name] for item in reply[1]]


def keys(client):
    kv = client.kv
    index, entry = kv.get("app/a")
    assert int(index) > 0 and entry is None
    assert kv.put("app/a", b"\x00\xff", flags=2**64 - 1, cas=0)
    assert not kv.put("app/a", "again", cas=0)
    index, entry = kv.get("app/a")
    same((entry["Value"], entry["Flags"], entry["ModifyIndex"]), (b"\x00\xff", 2**64 - 1, int(index)))

    with ThreadPoolExecutor() as pool:
        parked = pool.submit(connect().kv.get, "app/a", index=index, wait="30s")
        same(kv.get("app/a", index=index, wait="100ms"), (index, entry))
        assert not parked.done()
        assert kv.put("app/a", "new", cas=index)
        same(parked.result()[1]["Value"], b"new")

    assert kv.put("app/dir/b c", None)
    same(column(kv.get("app/", recurse=True), "Value"), [b"new", None])
    same(kv.get("app/", keys=True, separator="/")[1], ["app/a", "app/dir/"])
    assert not kv.delete("app/a", cas=index)
    assert kv.delete("app/", recurse=True)
    same(kv.get("app/", recurse=True)[1], None)


def sessions(client):
    kv, session = client.kv, client.session
    first = session.create(name="first", ttl=60, lock_delay=0, behavior="delete")
    second = session.create(name="second", checks=[])
    same(sorted(column(session.list(), "Name")), ["first", "second"])
    same(len(session.node("agent")[1]), 2)
    same(session.renew(first)["TTL"], "60s")
    same(session.info(second)[1]["LockDelay"], 15 * 10**9)

    assert kv.put("leader", "first", acquire=first)
    assert not kv.put("leader", "second", acquire=second)
    same(kv.get("leader")[1]["Session"], first)
    assert session.destroy(first)
    same((kv.get("leader")[1], session.info(first)[1]), (None, None))
    with raises(ConsulException, "500 invalid session"):
        kv.put("leader", "first", acquire=first)
    assert kv.put("leader", "second", acquire=second)
    assert kv.put("leader", "nobody", release=second)
    assert "Session" not in kv.get("leader")[1]


def transactions(client):
    def operation(verb, key, value=b""):
        return {"KV": {"Verb": verb, "Key": key, "Value": base64.b64encode(value).decode()}}

    # py-consul sends no token with a transaction, so the default token is what counts.
    client.agent.token.set_default(MANAGEMENT)
    results = client.txn.put([operation("set", "txn/a", b"1"), operation("get", "txn/a")])["Results"]
    same([result["KV"]["Value"] for result in results], [None, "MQ=="])
    with raises(ClientError, "409"):
        client.txn.put([operation("set", "txn/a", b"2"), operation("check-not-exists", "txn/a")])
    same(client.kv.get("txn/a")[1]["Value"], b"1")


class Application(BaseHTTPRequestHandler):
    status = 200

    def do_GET(self):
        self.send_response(self.status)
        self.end_headers()

    def log_message(self, *_):
        pass


def services(client):
    agent, health = client.agent, client.health
    application = ThreadingHTTPServer(("127.0.0.1", 0), Application)
    threading.Thread(target=application.serve_forever, daemon=True).start()
    port = application.server_port

    def statuses():
        return {check["CheckID"]: check["Status"] for check in health.checks("web")[1]}

    def passing():
        return [entry["Service"]["ID"] for entry in health.service("web", passing=True, tag="v1")[1]]

    same(agent.self()["Config"]["NodeName"], "agent")
    same([member["Name"] for member in agent.members()], ["agent"])
    http = Check.http(f"http://127.0.0.1:{port}/health", "1s")
    assert agent.service.register("web", "web-1", "127.0.0.1", port, ["v1"], http, meta={"v": "2"})
    assert agent.check.register("port", Check.tcp("127.0.0.1", port, "1s"), service_id="web-1")
    assert agent.check.register("beat", Check.ttl("10m"), service_id="web-1")
    same(list(agent.services(filter_expr='Meta.v == "2" and "v1" in Tags')), ["web-1"])
    same(agent.services(filter_expr='Meta.v == "3"'), {})
    same(agent.service_definition("web-1")["Port"], port)
    becomes(statuses, {"service:web-1": "passing", "port": "passing", "beat": "critical"})
    same(passing(), [])
    same(column(health.state("critical"), "CheckID"), ["beat"])

    assert agent.check.ttl_pass("beat", notes="all well")
    same(agent.checks()["beat"]["Output"], "all well")
    becomes(passing, ["web-1"])
    assert agent.service.maintenance("web-1", True, reason="upgrade")
    becomes(passing, [])
    assert agent.service.maintenance("web-1", False)
    becomes(passing, ["web-1"])

    Application.status = 429
    assert agent.check.deregister("beat")
    becomes(statuses, {"service:web-1": "warning", "port": "passing"})
    assert agent.service.deregister("web-1")
    becomes(statuses, {})


def catalog(client):
    catalog = client.catalog
    service = {"Service": "db", "Tags": ["primary"], "Port": 5432}
    check = {"CheckID": "up", "Name": "up", "Status": "passing", "ServiceID": "db"}
    # With a token of its own, py-consul would add a field that Consul 1.7.3 refuses.
    writer = connect(None).catalog
    assert writer.register("far", "192.0.2.1", service=service, check=check)
    same(catalog.datacenters(), ["dc1"])
    same(client.status.peers(), [client.status.leader()])
    same(catalog.services()[1], {"consul": [], "db": ["primary"]})
    same(column(catalog.nodes(), "Node"), ["agent", "far"])
    same(column(catalog.service("db", tag="primary"), "ServicePort"), [5432])
    same(list(catalog.node("far")[1]["Services"]), ["db"])
    same(column(client.health.node("far"), "CheckID"), ["up"])
    assert writer.deregister("far")
    same(catalog.node("far")[1], None)


def acls(client):
    acl = client.acl
    policy = acl.policy.create("reader", rules={"key_prefix": {"txn/": {"policy": "read"}}})
    same(sorted(it["Name"] for it in acl.policy.list()), ["global-management", "reader"])
    role = acl.role.create("readers", policies_id=[policy["ID"]])
    same(acl.role.read_by_name("readers")["Policies"], [{"ID": policy["ID"], "Name": "reader"}])
    token = acl.token.create(roles_id=[role["ID"]], description="for reading")
    same(acl.token.read(token["AccessorID"])["Description"], "for reading")
    assert token["AccessorID"] in [it["AccessorID"] for it in acl.token.list()]

    reader = connect(token["SecretID"])
    same(reader.acl.token.read_self()["AccessorID"], token["AccessorID"])
    same(reader.kv.get("txn/a")[1]["Value"], b"1")
    same(reader.catalog.services()[1], {})
    with raises(ACLPermissionDenied, "Permission denied"):
        reader.kv.put("txn/a", "2")
    acl.policy.update(policy["ID"], "writer", rules={"key": {"txn/a": {"policy": "write"}}})
    assert reader.kv.put("txn/a", "2")

    assert acl.token.delete(token["AccessorID"])
    with raises(ACLPermissionDenied, "ACL not found"):
        reader.kv.get("txn/a")
    assert acl.role.delete(role["ID"]) and acl.policy.delete(policy["ID"])


for part in (keys, sessions, transactions, services, catalog, acls):
    part(connect())
print("done")
