"""Runs one peer on behalf of a Rust test.

Each line on stdin is a JSON array [command, arguments] that names a method of `Driver`. The method's
result is written to stdout as one line of JSON.
"""

import json
import sys

from consul_peer import CA, Acceptor, Dialer


class Driver:
    def __init__(self):
        self.peer = self.reported = None

    def accept(self, alpn=True, intermediate=False, follower=0):
        self.peer = Acceptor(name="east", alpn=alpn, ca=CA(intermediate=intermediate))
        self.peer.follower = follower
        return self.peer.token()

    def dial(self, token):
        self.peer = Dialer(token, name="east")
        self.peer.connect()

    def publish(self, **values):
        self.peer.publish(**values)

    def export(self, name, instances, mesh):
        self.peer.export(name, instances, mesh=mesh)

    def unexport(self, name):
        self.peer.unexport(name)

    def terminate(self):
        self.peer.terminate()

    def cut(self):
        self.peer.cut()

    def view(self, changed):
        """Returns the peer's state. If `changed` is set, first waits up to a second for the state
        to differ from the previous result.
        """
        with self.peer.changed:
            self.peer.wait(lambda: not changed or self._view() != self.reported, timeout=1)
            self.reported = self._view()
            return self.reported

    def _view(self):
        peer = self.peer
        replies = [reply for stream in peer.streams for reply in stream.replies.values()]
        return {
            "state": peer.state,
            "trust_domain": peer.ca.trust_domain,
            "roots": peer.roots,
            "services": peer.services,
            "list": peer.service_list,
            "bundle": peer.bundle,
            "addresses": peer.addresses,
            "advertised": peer.advertised,
            "endings": [stream.code.name for stream in peer.streams if stream.ended],
            "unanswered": len(peer.stream.sent.keys() - peer.stream.replies.keys()) if peer.stream else 0,
            "nacks": [reply["Error"]["message"] for reply in replies if reply["Error"]],
            "violations": list(peer.violations),
        }


def main():
    driver = Driver()
    for line in sys.stdin:
        command, arguments = json.loads(line)
        print(json.dumps(getattr(driver, command)(**arguments)), flush=True)
    if driver.peer:
        driver.peer.close()


if __name__ == "__main__":
    main()
