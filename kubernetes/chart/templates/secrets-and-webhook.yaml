{{- /* These share a file because the webhook needs the CA, which exists only while this file is rendered. */}}
{{- $namespace := .Release.Namespace }}
{{- $ca := "" }}
{{- if .Values.secrets.create }}
{{- $tls := (lookup "v1" "Secret" $namespace "meshpact-tls").data }}
{{- if not $tls }}
{{- $issuer := genCA "meshpact API" 3650 }}
{{- $names := list (printf "*.meshpact-server.%s.svc" $namespace) (printf "meshpact-controller.%s.svc" $namespace) "localhost" }}
{{- $leaf := genSignedCert "meshpact" (list "127.0.0.1") $names 3650 $issuer }}
{{- $tls = dict "ca.crt" (b64enc $issuer.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
{{- $ca = get $tls "ca.crt" }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: meshpact-tls
  namespace: {{ $namespace }}
  annotations:
    # Running pods trust this CA.
    helm.sh/resource-policy: keep
data: {{ toJson $tls }}
---
{{- $acl := (lookup "v1" "Secret" $namespace "meshpact-acl").data }}
{{- if not $acl }}
{{- $token := uuidv4 }}
{{- $settings := dict "acl" (dict "tokens" (dict "initial_management" $token)) }}
{{- $acl = dict "token" (b64enc $token) "server.json" (toJson $settings | b64enc) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: meshpact-acl
  namespace: {{ $namespace }}
  annotations:
    # The servers' data outlives the release, and only this token can manage it.
    helm.sh/resource-policy: keep
data: {{ toJson $acl }}
{{- else }}
{{- $ca = required "set `secrets.ca`, or turn `secrets.create` on" .Values.secrets.ca | b64enc }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: meshpact
webhooks:
  - name: inject.meshpact.svc
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that started without its firewall would be open to every caller.
    failurePolicy: Fail
    objectSelector:
      matchExpressions:
        - { key: meshpact/inject, operator: Exists }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
    clientConfig:
      caBundle: {{ $ca }}
      service: { namespace: {{ $namespace }}, name: meshpact-controller }
