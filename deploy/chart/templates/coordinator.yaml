{{- $this := list . "coordinator" }}
{{- $etcd := .Values.etcd.endpoints }}
{{- $secrets := dict "tls" .Values.tls.secretName "client-ca" .Values.tls.clientCASecretName "tokens" .Values.tokens.secretName }}
{{- if $etcd }}
{{- $secrets = merge $secrets (dict "etcd-tls" .Values.etcd.tlsSecretName "etcd-login" .Values.etcd.passwordSecretName) }}
{{- end }}
apiVersion: apps/v1
kind: {{ if $etcd }}Deployment{{ else }}StatefulSet{{ end }}
metadata:
  {{- include "meshgate.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "meshgate.selector" $this | nindent 6 }}
  {{- if $etcd }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  serviceName: {{ include "meshgate.name" . }}
  # With the default policy, an upgrade cannot replace a pod that never became ready.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.volume.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.volume.size }}}
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge (include "meshgate.labels" $this | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
      {{- if .Values.metrics.annotations }}
      {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "29601" "prometheus.io/path" "/metrics") }}
      {{- end }}
      annotations:
        {{- toYaml $annotations | nindent 8 }}
    spec:
      {{- include "meshgate.pod" . | nindent 6 }}
      {{- $context := deepCopy .Values.podSecurityContext }}
      {{- if .Values.mint.enabled }}
      {{- $range := dict "name" "net.ipv4.ip_local_port_range" "value" (printf "%v %v" .Values.mint.ports.first .Values.mint.ports.last) }}
      {{- $_ := set $context "sysctls" (append ($context.sysctls | default list) $range) }}
      {{- end }}
      securityContext:
        {{- toYaml $context | nindent 8 }}
      {{- if $etcd }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "meshgate.selector" $this | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - name: coordinator
          {{- include "meshgate.container" . | nindent 10 }}
          command: [meshgate-coordinator]
          args:
            - --listen={{ .Values.listenHost }}:29600
            - --monitor={{ .Values.listenHost }}:29601
            - --store={{ include "meshgate.store" . }}
            - --log-format=json
            {{- if .Values.tls.secretName }}
            - --server-cert=/etc/meshgate/tls/tls.crt
            - --server-key=/etc/meshgate/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientCASecretName }}
            - --client-ca=/etc/meshgate/client-ca/ca.crt
            {{- end }}
            {{- if .Values.tokens.secretName }}
            - --tokens=/etc/meshgate/tokens/tokens.yaml
            {{- end }}
            {{- if .Values.insecure }}
            - --insecure
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.mint.enabled .Values.extraEnv }}
          env:
            {{- if .Values.mint.enabled }}
            - {name: NCCL_SOCKET_IFNAME, value: {{ quote .Values.mint.interface }}}
            - {name: FLAGCX_SOCKET_IFNAME, value: {{ quote .Values.mint.interface }}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 29600}
            - {name: monitor, containerPort: 29601}
          startupProbe:
            httpGet: {path: /livez, port: monitor}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: monitor}
            timeoutSeconds: 5
          # A standby is ready too, or a rolling upgrade would never end.
          readinessProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if not $etcd }}
            - {name: store, mountPath: /var/lib/meshgate}
            {{- end }}
            {{- range $volume, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/meshgate/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret }}
            defaultMode: 288 # 0440
            {{- if eq $volume "client-ca" }}
            # A CA's Secret often holds its key too.
            items: [{key: ca.crt, path: ca.crt}]
            {{- end }}
        {{- end }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "meshgate.metadata" $this | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- if ne .Values.service.type "ClusterIP" }}
  # Keeps a client's own address, for the network policy to judge.
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- include "meshgate.selector" $this | nindent 4 }}
  # With no appProtocol, so that a proxy balances connections: a client leaves a standby by
  # opening a new one.
  ports:
    - {name: tcp-grpc, port: 29600, targetPort: grpc}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "meshgate.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "meshgate.selector" $this | nindent 6 }}
{{- end }}
