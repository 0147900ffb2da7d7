/* a */ Kind = "service-intentions" // b
Name = "db" # c
Sources = [{ Name = "web", Description = <<-END
  text
  END
  Permissions { Action = "allow" HTTP { PathRegex = "/\u00e9.*" Header = [{ Name = "x", Present = true },] } } }]
