{{- if .Values.dashboard.enabled }}
{{- $this := list . "dashboard" }}
{{- $name := print (include "meshgate.name" .) "-dashboard" }}
{{- $inNamespace := print $name "." .Release.Namespace }}
{{- $secured := or .Values.tls.secretName .Values.tokens.secretName }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "meshgate.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "meshgate.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "meshgate.labels" $this | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "meshgate.pod" . | nindent 6 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: dashboard
          {{- include "meshgate.container" . | nindent 10 }}
          command: [meshgate, dashboard]
          args:
            - --listen={{ .Values.listenHost }}:29680
            # It has no login of its own. The network policy decides who reaches it.
            - --insecure
            {{- range concat (list $name $inNamespace (print $inNamespace ".svc") (print $inNamespace ".svc.cluster.local")) .Values.dashboard.hosts }}
            - --allow-host={{ . }}
            {{- end }}
            - --coordinator={{ include "meshgate.host" . }}:29600
            {{- if .Values.tls.secretName }}
            - --tls-ca=/etc/meshgate/ca.crt
            {{- end }}
            {{- if .Values.tls.clientCASecretName }}
            - --tls-cert=/etc/meshgate/tls.crt
            - --tls-key=/etc/meshgate/tls.key
            {{- end }}
            {{- if .Values.tokens.secretName }}
            - --token-file=/etc/meshgate/token
            {{- end }}
          ports:
            - {name: http, containerPort: 29680}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.dashboard.resources | nindent 12 }}
          {{- if $secured }}
          volumeMounts:
            - {name: credentials, mountPath: /etc/meshgate, readOnly: true}
      volumes:
        - name: credentials
          secret:
            secretName: {{ quote .Values.dashboard.secretName }}
            defaultMode: 288 # 0440
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "meshgate.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "meshgate.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: 29680, targetPort: http}
{{- end }}
