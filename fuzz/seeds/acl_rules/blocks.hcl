acl = "read"
key_prefix "app/" { policy = "list" }
partition "retail" {
  mesh = "write"
  namespace_prefix "" {
    service "web" { policy = "write" intentions = "deny" }
  }
}
