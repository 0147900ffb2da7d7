{{- $component := list . "server" }}
{{- $etcd := .Values.server.etcd }}
{{- if and (gt (int .Values.server.replicas) 1) (not $etcd.endpoints) }}
{{- fail "more than one server needs `server.etcd.endpoints`" }}
{{- end }}
{{- if dig "datacenter" "" (.Values.global | default dict) }}
{{- fail "set `datacenter`, and not `global.datacenter`" }}
{{- end }}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace "meshpact-server" }}
{{- $datacenter := dig "metadata" "annotations" "meshpact/datacenter" .Values.datacenter $installed }}
{{- if ne $datacenter .Values.datacenter }}
{{- fail (printf "`datacenter` is %s and cannot be changed; set it, or pass --reuse-values" $datacenter) }}
{{- end }}
{{- include "meshpact.component" $component }}
---
apiVersion: v1
kind: Service
metadata:
  name: meshpact-server
  namespace: {{ .Release.Namespace }}
  annotations: { meshpact/sync: "false" }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ include "meshpact.labels" "server" }}
  ports:
    - { name: https, port: 8501 }
{{- if .Values.dns.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: meshpact-dns
  namespace: {{ .Release.Namespace }}
  annotations: { meshpact/sync: "false" }
spec:
  selector: {{ include "meshpact.labels" "server" }}
  ports:
    - { name: udp, port: 53, targetPort: 8600, protocol: UDP }
    - { name: tcp, port: 53, targetPort: 8600, protocol: TCP }
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: meshpact-server
  namespace: {{ .Release.Namespace }}
  annotations: { meshpact/datacenter: {{ quote .Values.datacenter }} }
spec:
  serviceName: meshpact-server
  replicas: {{ .Values.server.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ include "meshpact.labels" "server" }}
  template:
    metadata:
      labels: {{ include "meshpact.labels" "server" }}
    spec:
      {{- include "meshpact.pod" $component | nindent 6 }}
      containers:
        - name: server
          {{- include "meshpact.container" $component | nindent 10 }}
            # With these, `kubectl exec` can run the program's other commands.
            - { name: CONSUL_HTTP_ADDR, value: "https://127.0.0.1:8501" }
            - { name: CONSUL_CACERT, value: /var/run/secrets/tls/ca.crt }
            - { name: CONSUL_HTTP_TOKEN_FILE, value: /var/run/secrets/acl/token }
          command: [meshpact, server]
          args:
            - --datacenter={{ .Values.datacenter }}
            - --node=$(POD_NAME)
            - --advertise=$(POD_IP)
            - --http-addr=0.0.0.0:8501
            - --grpc-addr=$(POD_IP):8503
            - --allow-host=$(POD_NAME).meshpact-server.{{ .Release.Namespace }}.svc
            - --tls-cert=/var/run/secrets/tls/tls.crt
            - --tls-key=/var/run/secrets/tls/tls.key
            - --acl
            - --config=/var/run/secrets/acl/server.json
            {{- if .Values.dns.enabled }}
            - --dns-addr=$(POD_IP):8600
            {{- end }}
            {{- if $etcd.endpoints }}
            - {{ printf "--etcd=%s" (join "," $etcd.endpoints) | quote }}
            {{- else }}
            - --data-dir=/var/lib/meshpact/data
            {{- end }}
            {{- if $etcd.tlsSecret }}
            - --etcd-ca-file=/var/run/secrets/etcd/ca.crt
            - --etcd-cert=/var/run/secrets/etcd/tls.crt
            - --etcd-key=/var/run/secrets/etcd/tls.key
            {{- end }}
            {{- range .Values.server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - { name: https, containerPort: 8501 }
            - { name: peering, containerPort: 8503 }
          readinessProbe:
            httpGet: { path: /ready, port: https, scheme: HTTPS }
            periodSeconds: 2
          # Restarting a server does not bring etcd back, so only readiness depends on the store.
          livenessProbe:
            tcpSocket: { port: https }
            failureThreshold: 12
          volumeMounts:
            - { name: tls, mountPath: /var/run/secrets/tls, readOnly: true }
            - { name: acl, mountPath: /var/run/secrets/acl, readOnly: true }
            {{- if $etcd.tlsSecret }}
            - { name: etcd, mountPath: /var/run/secrets/etcd, readOnly: true }
            {{- end }}
            {{- if not $etcd.endpoints }}
            - { name: data, mountPath: /var/lib/meshpact }
            {{- end }}
      volumes:
        - { name: tls, secret: { secretName: meshpact-tls } }
        - { name: acl, secret: { secretName: meshpact-acl } }
        {{- if $etcd.tlsSecret }}
        - { name: etcd, secret: { secretName: {{ quote $etcd.tlsSecret }} } }
        {{- end }}
  {{- if not $etcd.endpoints }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.server.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.server.storage }} }
  {{- end }}
