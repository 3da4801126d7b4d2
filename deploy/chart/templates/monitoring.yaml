{{- $v := .Values }}
{{- if $v.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "settle.metadata" (dict "root" $ "labels" $v.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "settle.selector" (dict "root" $) | nindent 6 }}
  endpoints:
    - port: ops
      interval: {{ $v.serviceMonitor.interval }}
      # The rules and the dashboard take one job to be one service.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "settle.job" . | quote }}}
{{- end }}
{{- if $v.alerts.enabled }}
{{- if not $v.serviceMonitor.enabled }}
{{- fail "alerts.enabled needs serviceMonitor.enabled, which names the job that the rules watch" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "settle.metadata" (dict "root" $ "labels" $v.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job="settle"` (printf "job=%q" (include "settle.job" .)) | nindent 2 }}
{{- end }}
{{- if $v.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "settle.metadata" (dict "root" $ "role" "dashboard" "labels" $v.dashboard.labels) | nindent 2 }}
data:
  settle.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
