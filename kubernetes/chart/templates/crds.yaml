{{- if .Values.crds.create }}
{{- range $plural, $kind := include "meshpact.kinds" . | fromYaml }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $plural }}.consul.hashicorp.com
  annotations:
    # Deleting a definition deletes all of its resources.
    helm.sh/resource-policy: keep
spec:
  group: consul.hashicorp.com
  scope: Namespaced
  names: { kind: {{ $kind }}, plural: {{ $plural }}, categories: [meshpact] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Synced, type: string, jsonPath: ".status.conditions[0].status" }
        - { name: Reason, type: string, jsonPath: ".status.conditions[0].reason" }
        - { name: Message, type: string, jsonPath: ".status.conditions[0].message", priority: 1 }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
      schema:
        # The API server would drop a field that a schema lacks, and a misspelt rule would then be lost without
        # a word. The controller validates each resource, and reports in its status.
        openAPIV3Schema:
          type: object
          x-kubernetes-preserve-unknown-fields: true
          {{- if eq $kind "ServiceIntentions" }}
          # Without a destination, nobody could tell which service a broken resource was meant to protect.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [destination]
              properties:
                destination:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  required: [name]
                  properties:
                    name: { type: string, minLength: 1 }
          {{- end }}
{{- end }}
{{- end }}
