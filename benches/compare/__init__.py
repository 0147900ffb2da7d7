"""meshpact beside Envoy, HAProxy, ztunnel and Consul, on loopback only. `scripts/bench` runs it.

    load -> outbound proxy -> mTLS -> inbound proxy -> backend

Every measurement starts fresh processes. What is measured is pinned to one core, and the load and the
backend to another. Contenders take turns within each round, so that noise hits them alike. When
it runs as root, the whole benchmark is in a network namespace of its own.
"""
