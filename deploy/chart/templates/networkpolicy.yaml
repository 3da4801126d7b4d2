{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "settle.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "settle.selector" (dict "root" $) | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  {{- if or .metricsFrom .consoleFrom }}
  ingress:
    {{- with .metricsFrom }}
    - {ports: [{port: ops}], from: {{ toJson . }}}
    {{- end }}
    {{- with .consoleFrom }}
    - {ports: [{port: console}], from: {{ toJson . }}}
    {{- end }}
  {{- end }}
  {{- with .egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
