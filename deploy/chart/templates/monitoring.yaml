{{- $this := list . "coordinator" }}
{{- $metadata := merge (include "meshgate.metadata" $this | fromYaml) (dict "labels" .Values.metrics.labels) }}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "meshgate.selector" $this | nindent 6 }}
  podMetricsEndpoints:
    - {port: monitor, path: /metrics}
{{- end }}
{{- with .Values.metrics.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  {{- pick (fromYaml .) "groups" | toYaml | nindent 2 }}
{{- end }}
