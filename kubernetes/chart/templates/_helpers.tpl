{{/* The labels that select the pods of one component, whose name is the argument. */}}
{{- define "meshpact.labels" -}}
{ app.kubernetes.io/name: meshpact, app.kubernetes.io/component: {{ . }} }
{{- end }}

{{/* The addresses of the servers' HTTP API, separated by commas. A client chooses among them itself. */}}
{{- define "meshpact.servers" -}}
{{- range $ordinal := until (int .Values.server.replicas) -}}
{{ if $ordinal }},{{ end }}https://meshpact-server-{{ $ordinal }}.meshpact-server.{{ $.Release.Namespace }}.svc:8501
{{- end }}
{{- end }}

{{/* The fields that all pods share. The argument is a list of the root context and the component. */}}
{{- define "meshpact.pod" -}}
{{- $root := first . -}}
serviceAccountName: meshpact-{{ last . }}
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $root.Values.nodeSelector }}
tolerations: {{ toJson $root.Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{ include "meshpact.labels" (last .) }}
{{- end }}

{{/* The fields that all containers share, with the same argument. */}}
{{- define "meshpact.container" -}}
{{- $root := first . -}}
image: {{ required "set `image` to the image that you have built from the Containerfile" $root.Values.image | quote }}
imagePullPolicy: {{ $root.Values.imagePullPolicy }}
resources: {{ toJson (get $root.Values (last .)).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
env:
  - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
  - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
{{- end }}

{{/* The service account and the disruption budget of one component, with the same argument. */}}
{{- define "meshpact.component" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meshpact-{{ last . }}
  namespace: {{ (first .).Release.Namespace }}
automountServiceAccountToken: {{ eq (last .) "controller" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: meshpact-{{ last . }}
  namespace: {{ (first .).Release.Namespace }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "meshpact.labels" (last .) }}
{{- end }}

{{/* The kind of each custom resource, by its plural. */}}
{{- define "meshpact.kinds" -}}
exportedservices: ExportedServices
meshes: Mesh
peeringacceptors: PeeringAcceptor
peeringdialers: PeeringDialer
proxydefaults: ProxyDefaults
samenessgroups: SamenessGroup
servicedefaults: ServiceDefaults
serviceintentions: ServiceIntentions
serviceresolvers: ServiceResolver
servicerouters: ServiceRouter
servicesplitters: ServiceSplitter
{{- end }}
