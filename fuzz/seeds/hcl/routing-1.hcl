Kind          = "service-resolver"
Name          = "api"
DefaultSubset = "v1"
Subsets = {
  v1 = { Filter = "Service.Meta.version == v1" }
  v2 = { Filter = "Service.Meta.version == v2", OnlyPassing = true }
}
Failover = {
  "*" = { Targets = [{ Peer = "east" }, { Service = "api-readonly" }] }
}
