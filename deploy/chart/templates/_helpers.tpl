{{/* Starts with a letter, as a Service's name must, and leaves room for a StatefulSet's suffixes. */}}
{{- define "meshgate.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (hasPrefix "meshgate" $name) }}{{ $name = print "meshgate-" $name }}{{ end -}}
{{- if gt (len $name) 52 }}{{ $name = print (trunc 45 $name) "-" (sha256sum $name | trunc 6) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "meshgate.host" -}}
{{ include "meshgate.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The next three take a list: the root context, and the component. */}}
{{- define "meshgate.selector" -}}
app.kubernetes.io/name: meshgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "meshgate.labels" -}}
{{ include "meshgate.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "meshgate.metadata" -}}
name: {{ include "meshgate.name" (first .) }}{{ if ne (last .) "coordinator" }}-{{ last . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "meshgate.labels" . | nindent 2 }}
{{- end }}

{{- define "meshgate.pod" -}}
automountServiceAccountToken: false
# Service links would fill the environment with MESHGATE_* variables.
enableServiceLinks: false
{{- range $key, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "meshgate.container" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "meshgate.store" -}}
{{- with .Values.etcd -}}
{{- if .endpoints -}}
etcd://{{ join "," .endpoints }}/{{ .prefix }}?lease={{ .lease }}
{{- if .history }}&history={{ toJson .history | trimAll "\"" }}{{ end }}
{{- if .tlsSecretName }}&ca=/etc/meshgate/etcd-tls/ca.crt{{ end }}
{{- if .clientCertificate }}&cert=/etc/meshgate/etcd-tls/tls.crt&key=/etc/meshgate/etcd-tls/tls.key{{ end }}
{{- if .user }}&user={{ urlquery .user | replace "+" "%20" }}&password_file=/etc/meshgate/etcd-login/password{{ end }}
{{- else -}}
sqlite:/var/lib/meshgate/meshgate.db
{{- end -}}
{{- end -}}
{{- end }}

{{- define "meshgate.dns" -}}
- ports:
    - {protocol: UDP, port: 53}
    - {protocol: TCP, port: 53}
{{- end }}
