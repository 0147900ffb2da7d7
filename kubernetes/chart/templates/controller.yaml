{{- $component := list . "controller" }}
{{- $sidecar := dict "image" .Values.image "imagePullPolicy" .Values.imagePullPolicy "resources" .Values.sidecar.resources }}
{{- include "meshpact.component" $component }}
---
apiVersion: v1
kind: Service
metadata:
  name: meshpact-controller
  namespace: {{ .Release.Namespace }}
  annotations: { meshpact/sync: "false" }
spec:
  selector: {{ include "meshpact.labels" "controller" }}
  ports:
    - { name: webhook, port: 443, targetPort: 9443 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meshpact-controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {{ include "meshpact.labels" "controller" }}
  template:
    metadata:
      labels: {{ include "meshpact.labels" "controller" }}
    spec:
      {{- include "meshpact.pod" $component | nindent 6 }}
      containers:
        - name: controller
          {{- include "meshpact.container" $component | nindent 10 }}
          command: [meshpact-kubernetes, controller]
          args:
            - --namespace={{ .Release.Namespace }}
            - --pod-name=$(POD_NAME)
            - {{ printf "--region=%s" .Values.region | quote }}
            - --servers={{ include "meshpact.servers" . }}
            - --ca-file=/var/run/secrets/tls/ca.crt
            - --token-file=/var/run/secrets/acl/token
            - --reviewer-dir=/var/run/secrets/reviewer
            - --gateway-account=meshpact-gateway
            - --webhook-addr=$(POD_IP):9443
            - --tls-cert=/var/run/secrets/tls/tls.crt
            - --tls-key=/var/run/secrets/tls/tls.key
            - {{ printf "--sidecar-container=%s" (toJson $sidecar) | quote }}
          ports:
            - { name: webhook, containerPort: 9443 }
          readinessProbe:
            httpGet: { path: /ready, port: webhook, scheme: HTTPS }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /ready, port: webhook, scheme: HTTPS }
            timeoutSeconds: 5
          # Connections keep arriving until every node has seen that the pod is terminating.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: tls, mountPath: /var/run/secrets/tls, readOnly: true }
            - { name: acl, mountPath: /var/run/secrets/acl, readOnly: true }
            - { name: reviewer, mountPath: /var/run/secrets/reviewer, readOnly: true }
      volumes:
        - { name: tls, secret: { secretName: meshpact-tls } }
        - { name: acl, secret: { secretName: meshpact-acl } }
        - { name: reviewer, secret: { secretName: meshpact-token-reviewer } }
