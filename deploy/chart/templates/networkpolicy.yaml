{{- /* A rule with no peers allows everyone, so an empty list must leave its rule out. */ -}}
{{- if .Values.networkPolicy.enabled }}
{{- $coordinator := list . "coordinator" }}
{{- $dashboard := list . "dashboard" }}
{{- $mint := .Values.mint }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "meshgate.metadata" $coordinator | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "meshgate.selector" $coordinator | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - {protocol: TCP, port: 29600}
        {{- if $mint.enabled }}
        - {protocol: TCP, port: {{ $mint.ports.first }}, endPort: {{ $mint.ports.last }}}
        {{- end }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - {protocol: TCP, port: 29601}
    {{- end }}
    {{- if .Values.dashboard.enabled }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "meshgate.selector" $dashboard | nindent 14 }}
      ports:
        - {protocol: TCP, port: 29600}
    {{- end }}
  egress:
    {{- with .Values.etcd.endpoints }}
    {{- include "meshgate.dns" . | nindent 4 }}
    {{- $ports := list }}
    {{- range . }}{{ $ports = append $ports (splitList ":" . | last) }}{{ end }}
    - ports:
        {{- range uniq $ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- end }}
    {{- if and $mint.enabled .Values.networkPolicy.clients }}
    - to:
        {{- toYaml .Values.networkPolicy.clients | nindent 8 }}
      ports:
        - {protocol: TCP, port: {{ $mint.workerPorts.first }}, endPort: {{ $mint.workerPorts.last }}}
    {{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "meshgate.metadata" $dashboard | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "meshgate.selector" $dashboard | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with .Values.networkPolicy.viewers }}
  ingress:
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - {protocol: TCP, port: 29680}
  {{- end }}
  egress:
    {{- include "meshgate.dns" . | nindent 4 }}
    - to:
        - podSelector:
            matchLabels:
              {{- include "meshgate.selector" $coordinator | nindent 14 }}
      ports:
        - {protocol: TCP, port: 29600}
{{- end }}
{{- end }}
