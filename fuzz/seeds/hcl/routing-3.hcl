Kind = "service-router"
Name = "api"
Routes = [{
  Match       = { HTTP = { PathPrefix = "/v2/" } }
  Destination = { ServiceSubset = "v2", PrefixRewrite = "/", RetryOn = ["gateway-error"], NumRetries = 2 }
}]
