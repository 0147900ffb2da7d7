{{- $component := list . "gateway" }}
{{- if .Values.gateway.replicas }}
{{- include "meshpact.component" $component }}
{{- if and .Values.gateway.dialOut .Values.gateway.wanAddress }}
{{- fail "gateway.wanAddress must be empty with gateway.dialOut, because no peer dials such a gateway" }}
{{- end }}
{{- if not .Values.gateway.dialOut }}
---
apiVersion: v1
kind: Service
metadata:
  name: meshpact-gateway
  namespace: {{ .Release.Namespace }}
  annotations: {{ merge (dict "meshpact/sync" "false") .Values.gateway.serviceAnnotations | toJson }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector: {{ include "meshpact.labels" "gateway" }}
  ports:
    - { name: gateway, port: 8443 }
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: meshpact-gateway
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  selector:
    matchLabels: {{ include "meshpact.labels" "gateway" }}
  template:
    metadata:
      labels: {{ include "meshpact.labels" "gateway" }}
    spec:
      {{- include "meshpact.pod" $component | nindent 6 }}
      containers:
        - name: gateway
          {{- include "meshpact.container" $component | nindent 10 }}
          command: [meshpact, gateway]
          args:
            - --id=$(POD_NAME)
            - --address=$(POD_IP):8443
            {{- if .Values.gateway.dialOut }}
            - --dial-out
            {{- end }}
            {{- with .Values.gateway.wanAddress }}
            - {{ printf "--wan-address=%s" . | quote }}
            {{- end }}
            - --admin-addr=$(POD_IP):20001
            - --http-addr={{ include "meshpact.servers" . }}
            - --ca-file=/var/run/secrets/meshpact/ca.crt
            - --auth-method=kubernetes
            - --jwt-file=/var/run/secrets/meshpact/token
          ports:
            - { name: gateway, containerPort: 8443 }
            - { name: admin, containerPort: 20001 }
          startupProbe:
            httpGet: { path: /ready, port: admin }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /ready, port: admin }
            periodSeconds: 2
          livenessProbe:
            tcpSocket: { port: admin }
          # Connections keep arriving until every node has seen that the pod is terminating.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          volumeMounts:
            - { name: login, mountPath: /var/run/secrets/meshpact, readOnly: true }
      volumes:
        - name: login
          projected:
            sources:
              - serviceAccountToken: { path: token, audience: meshpact, expirationSeconds: 3600 }
              - secret: { name: meshpact-tls, items: [{ key: ca.crt, path: ca.crt }] }
{{- end }}
