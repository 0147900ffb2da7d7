"""Exercises the py-consul client against the server at CONSUL_HTTP_ADDR.

CONSUL_HTTP_TOKEN must hold a management token. Prints "done" if every assertion passes.
"""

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


def assert_equal(actual, expected):
    assert actual == expected, f"{actual!r} is not {expected!r}"


def wait_for(read, expected):
    deadline = time.monotonic() + 30
    while (actual := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert_equal(actual, expected)


@contextmanager
def raises(kind, message):
    try:
        yield
    except kind as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} with {message!r}")


def column(reply, name):
    """Returns the field `name` of every item in a py-consul (index, items) reply."""
    return [item[name] for item in reply[1]]


def check_keys(client):
    kv = client.kv
    index, entry = kv.get("app/a")
    assert int(index) > 0 and entry is None
    assert kv.put("app/a", b"\x00\xff", flags=2**64 - 1, cas=0)
    assert not kv.put("app/a", "again", cas=0)
    index, entry = kv.get("app/a")
    assert_equal((entry["Value"], entry["Flags"], entry["ModifyIndex"]), (b"\x00\xff", 2**64 - 1, int(index)))

    with ThreadPoolExecutor() as pool:
        blocking_query = pool.submit(connect().kv.get, "app/a", index=index, wait="30s")
        assert_equal(kv.get("app/a", index=index, wait="100ms"), (index, entry))
        assert not blocking_query.done()
        assert kv.put("app/a", "new", cas=index)
        assert_equal(blocking_query.result()[1]["Value"], b"new")

    assert kv.put("app/dir/b c", None)
    assert_equal(column(kv.get("app/", recurse=True), "Value"), [b"new", None])
    assert_equal(kv.get("app/", keys=True, separator="/")[1], ["app/a", "app/dir/"])
    assert not kv.delete("app/a", cas=index)
    assert kv.delete("app/", recurse=True)
    assert_equal(kv.get("app/", recurse=True)[1], None)


def check_sessions(client):
    kv, session = client.kv, client.session
    first = session.create(name="first", ttl=60, lock_delay=0, behavior="delete")
    second = session.create(name="second", checks=[])
    assert_equal(sorted(column(session.list(), "Name")), ["first", "second"])
    assert_equal(len(session.node("agent")[1]), 2)
    assert_equal(session.renew(first)["TTL"], "60s")
    assert_equal(session.info(second)[1]["LockDelay"], 15 * 10**9)

    assert kv.put("leader", "first", acquire=first)
    assert not kv.put("leader", "second", acquire=second)
    assert_equal(kv.get("leader")[1]["Session"], first)
    assert session.destroy(first)
    assert_equal((kv.get("leader")[1], session.info(first)[1]), (None, None))
    with raises(ConsulException, "500 invalid session"):
        kv.put("leader", "first", acquire=first)
    assert kv.put("leader", "second", acquire=second)
    assert kv.put("leader", "nobody", release=second)
    assert "Session" not in kv.get("leader")[1]


def check_transactions(client):
    def operation(verb, key, value=b""):
        return {"KV": {"Verb": verb, "Key": key, "Value": base64.b64encode(value).decode()}}

    # py-consul sends no token with a transaction, so the agent's default token applies.
    client.agent.token.set_default(MANAGEMENT)
    results = client.txn.put([operation("set", "txn/a", b"1"), operation("get", "txn/a")])["Results"]
    assert_equal([result["KV"]["Value"] for result in results], [None, "MQ=="])
    with raises(ClientError, "409"):
        client.txn.put([operation("set", "txn/a", b"2"), operation("check-not-exists", "txn/a")])
    assert_equal(client.kv.get("txn/a")[1]["Value"], b"1")


class Application(BaseHTTPRequestHandler):
    status = 200

    def do_GET(self):
        self.send_response(self.status)
        self.end_headers()

    def log_message(self, *_):
        pass


def check_services(client):
    agent, health = client.agent, client.health
    application = ThreadingHTTPServer(("127.0.0.1", 0), Application)
    threading.Thread(target=application.serve_forever, daemon=True).start()
    port = application.server_port

    def statuses():
        return {check["CheckID"]: check["Status"] for check in health.checks("web")[1]}

    def passing():
        return [entry["Service"]["ID"] for entry in health.service("web", passing=True, tag="v1")[1]]

    assert_equal(agent.self()["Config"]["NodeName"], "agent")
    assert_equal([member["Name"] for member in agent.members()], ["agent"])
    http = Check.http(f"http://127.0.0.1:{port}/health", "1s")
    assert agent.service.register("web", "web-1", "127.0.0.1", port, ["v1"], http, meta={"v": "2"})
    assert agent.check.register("port", Check.tcp("127.0.0.1", port, "1s"), service_id="web-1")
    assert agent.check.register("beat", Check.ttl("10m"), service_id="web-1")
    assert_equal(list(agent.services(filter_expr='Meta.v == "2" and "v1" in Tags')), ["web-1"])
    assert_equal(agent.services(filter_expr='Meta.v == "3"'), {})
    assert_equal(agent.service_definition("web-1")["Port"], port)
    wait_for(statuses, {"service:web-1": "passing", "port": "passing", "beat": "critical"})
    assert_equal(passing(), [])
    assert_equal(column(health.state("critical"), "CheckID"), ["beat"])

    assert agent.check.ttl_pass("beat", notes="all well")
    assert_equal(agent.checks()["beat"]["Output"], "all well")
    wait_for(passing, ["web-1"])
    assert agent.service.maintenance("web-1", True, reason="upgrade")
    wait_for(passing, [])
    assert agent.service.maintenance("web-1", False)
    wait_for(passing, ["web-1"])

    Application.status = 429
    assert agent.check.deregister("beat")
    wait_for(statuses, {"service:web-1": "warning", "port": "passing"})
    assert agent.service.deregister("web-1")
    wait_for(statuses, {})


def check_catalog(client):
    catalog = client.catalog
    service = {"Service": "db", "Tags": ["primary"], "Port": 5432}
    check = {"CheckID": "up", "Name": "up", "Status": "passing", "ServiceID": "db"}
    # A client with its own token would add a field to the request that Consul 1.7.3 rejects.
    writer = connect(None).catalog
    assert writer.register("far", "192.0.2.1", service=service, check=check)
    assert_equal(catalog.datacenters(), ["dc1"])
    assert_equal(client.status.peers(), [client.status.leader()])
    assert_equal(catalog.services()[1], {"consul": [], "db": ["primary"]})
    assert_equal(column(catalog.nodes(), "Node"), ["agent", "far"])
    assert_equal(column(catalog.service("db", tag="primary"), "ServicePort"), [5432])
    assert_equal(list(catalog.node("far")[1]["Services"]), ["db"])
    assert_equal(column(client.health.node("far"), "CheckID"), ["up"])
    assert writer.deregister("far")
    assert_equal(catalog.node("far")[1], None)


def check_acls(client):
    acl = client.acl
    policy = acl.policy.create("reader", rules={"key_prefix": {"txn/": {"policy": "read"}}})
    assert_equal(sorted(item["Name"] for item in acl.policy.list()), ["global-management", "reader"])
    role = acl.role.create("readers", policies_id=[policy["ID"]])
    assert_equal(acl.role.read_by_name("readers")["Policies"], [{"ID": policy["ID"], "Name": "reader"}])
    token = acl.token.create(roles_id=[role["ID"]], description="for reading")
    assert_equal(acl.token.read(token["AccessorID"])["Description"], "for reading")
    assert token["AccessorID"] in [item["AccessorID"] for item in acl.token.list()]

    reader = connect(token["SecretID"])
    assert_equal(reader.acl.token.read_self()["AccessorID"], token["AccessorID"])
    assert_equal(reader.kv.get("txn/a")[1]["Value"], b"1")
    assert_equal(reader.catalog.services()[1], {})
    with raises(ACLPermissionDenied, "Permission denied"):
        reader.kv.put("txn/a", "2")
    acl.policy.update(policy["ID"], "writer", rules={"key": {"txn/a": {"policy": "write"}}})
    assert reader.kv.put("txn/a", "2")

    assert acl.token.delete(token["AccessorID"])
    with raises(ACLPermissionDenied, "ACL not found"):
        reader.kv.get("txn/a")
    assert acl.role.delete(role["ID"]) and acl.policy.delete(policy["ID"])


for part in (check_keys, check_sessions, check_transactions, check_services, check_catalog, check_acls):
    part(connect())
print("done")
