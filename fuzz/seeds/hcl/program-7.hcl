service {
  name = "web"
  port = 8080
  check { tcp = "127.0.0.1:8080"  interval = "5s" }
  connect { sidecar_service { proxy {
    upstreams = [{ destination_name = "api", destination_peer = "east", local_bind_port = 9191 }]
  } } }
}
