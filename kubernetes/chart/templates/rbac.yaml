{{- $namespace := .Release.Namespace }}
{{- $plurals := include "meshpact.kinds" . | fromYaml | keys | sortAlpha }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meshpact-controller
rules:
  - { apiGroups: [""], resources: [pods, services], verbs: [list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
  - { apiGroups: [consul.hashicorp.com], resources: {{ toJson $plurals }}, verbs: [list, watch] }
  - apiGroups: [consul.hashicorp.com]
    verbs: [patch]
    resources:
      {{- range $plurals }}
      - {{ . }}/status
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: meshpact-controller
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: meshpact-controller }
subjects:
  - { kind: ServiceAccount, name: meshpact-controller, namespace: {{ $namespace }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meshpact-controller
  namespace: {{ $namespace }}
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [meshpact-controller], verbs: [get, update] }
  # For peering tokens.
  - { apiGroups: [""], resources: [secrets], verbs: [create, get, update] }
  - { apiGroups: [consul.hashicorp.com], resources: [peeringacceptors], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meshpact-controller
  namespace: {{ $namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: meshpact-controller }
subjects:
  - { kind: ServiceAccount, name: meshpact-controller, namespace: {{ $namespace }} }
---
# The servers store this account's token in their auth method. It can only ask whether another token is valid.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meshpact-token-reviewer
  namespace: {{ $namespace }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: meshpact-token-reviewer
  namespace: {{ $namespace }}
  annotations: { kubernetes.io/service-account.name: meshpact-token-reviewer }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: meshpact-token-reviewer
rules:
  - { apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: meshpact-token-reviewer
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: meshpact-token-reviewer }
subjects:
  - { kind: ServiceAccount, name: meshpact-token-reviewer, namespace: {{ $namespace }} }
