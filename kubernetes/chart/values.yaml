# The name of this cluster in the mesh. It cannot be changed later.
datacenter: dc1
# The region of the endpoints' localities. Their zones come from Kubernetes.
region: ""

# The image that you have built from the Containerfile. Required.
image: ""
imagePullPolicy: IfNotPresent
# Such as [{ name: registry }]. A pod with a sidecar pulls the image with its own secrets.
imagePullSecrets: []
# Where the chart's pods may run.
nodeSelector: {}
tolerations: []

server:
  # More than one server needs etcd.
  replicas: 1
  # The size and the class of the volume, which is used only without etcd.
  storage: 1Gi
  storageClassName: ""
  etcd:
    endpoints: []
    # A Secret with ca.crt, tls.crt and tls.key for etcd.
    tlsSecret: ""
  # More flags for `meshpact server`.
  extraArgs: []
  resources:
    requests: { cpu: 100m, memory: 128Mi }

gateway:
  replicas: 2
  serviceType: LoadBalancer
  serviceAnnotations: {}
  # The HOST:PORT at which peers reach the gateway's Service, whose port is 8443. If this is empty, peers dial
  # the gateway's pods directly.
  wanAddress: ""
  # Whether the gateways open tunnels to their peers instead of being dialed. They then have no Service.
  dialOut: false
  resources:
    requests: { cpu: 100m, memory: 64Mi }

controller:
  replicas: 2
  resources:
    requests: { cpu: 50m, memory: 64Mi }

sidecar:
  resources:
    requests: { cpu: 10m, memory: 32Mi }

dns:
  # Whether the Service meshpact-dns answers queries for the domain `consul`.
  enabled: true

secrets:
  # Whether Helm generates the Secrets meshpact-tls and meshpact-acl. Turn this off if you render the chart with
  # `helm template`, which would generate new ones each time.
  create: true
  # The PEM roots of your own meshpact-tls. Required if `create` is off.
  ca: ""

crds:
  # Turn this off if Consul's chart has installed the resource definitions. The controller waits until all eleven exist.
  create: true
