{{- /* Rules between values. The schema could state them, but could not say what to do. */ -}}
{{- with .Values }}
{{- if not .image }}
  {{- fail "set image: build the Dockerfile, and push the result where the cluster can pull it" }}
{{- end }}
{{- if not (or .insecure .tls.secretName) }}
  {{- fail "without tls.secretName, tokens and IDs cross the network in the clear: set it, or insecure=true" }}
{{- end }}
{{- if not (or .insecure .tokens.secretName .tls.clientCASecretName) }}
  {{- fail "anyone could join or delete any job: set tokens.secretName, tls.clientCASecretName or insecure=true" }}
{{- end }}
{{- if and .tls.clientCASecretName (not .tls.secretName) }}
  {{- fail "tls.clientCASecretName needs tls.secretName" }}
{{- end }}
{{- if and (gt (int .replicas) 1) (not .etcd.endpoints) }}
  {{- fail "several replicas need etcd.endpoints: on volumes of their own, each would form its own jobs" }}
{{- end }}
{{- if and .etcd.endpoints (not (or .etcd.tlsSecretName .etcd.insecure)) }}
  {{- fail "etcd holds communicator IDs: set etcd.tlsSecretName, or etcd.insecure=true" }}
{{- end }}
{{- if and .etcd.clientCertificate (not .etcd.tlsSecretName) }}
  {{- fail "etcd.clientCertificate needs etcd.tlsSecretName" }}
{{- end }}
{{- if ne (empty .etcd.user) (empty .etcd.passwordSecretName) }}
  {{- fail "set both etcd.user and etcd.passwordSecretName, or neither" }}
{{- end }}
{{- range $name, $range := pick .mint "ports" "workerPorts" }}
  {{- if gt (int $range.first) (int $range.last) }}
    {{- fail (printf "mint.%s.first must not be above mint.%s.last" $name $name) }}
  {{- end }}
{{- end }}
{{- if and (le (int .mint.ports.first) 29601) (ge (int .mint.ports.last) 29600) }}
  {{- fail "mint.ports must leave out the coordinator's own ports, 29600 and 29601" }}
{{- end }}
{{- if and .dashboard.enabled (or .tls.secretName .tokens.secretName) (not .dashboard.secretName) }}
  {{- fail "the dashboard needs dashboard.secretName to reach a coordinator with TLS or tokens" }}
{{- end }}
{{- if and .metrics.rules (not (fromYaml .metrics.rules).groups) }}
  {{- fail "metrics.rules is the text of a rule file: use --set-file metrics.rules=deploy/alerts.yaml" }}
{{- end }}
{{- end }}
