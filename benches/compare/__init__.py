"""meshpact beside Envoy, HAProxy and Consul, on 127.0.0.1 only. `scripts/bench` runs it.

    load -> outbound proxy -> mTLS -> inbound proxy -> backend

Every measurement starts fresh processes. What is measured is pinned to one core, and the load and the
backend to another. Contenders take turns within each round, so that noise hits them alike.
"""
