Kind = "gateway-networks"
Name = "default"
metadata { v = 1 }
Networks = [
  { Name = "private", CIDRs = ["10.0.0.0/8", "fd00::/8"], Trusted = true, Peers = ["next-door"], Gateways = 2 },
  { Name = "public", CIDRs = ["203.0.113.0/24"], Peers = ["overseas"], Gateways = 1 },
]
