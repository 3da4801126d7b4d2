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
  {{- $ports := concat $.Values.consumer.ports $.Values.relay.ports }}
  {{- if or .metricsFrom .consoleFrom (and .portsFrom $ports) }}
  ingress:
    {{- with .metricsFrom }}
    - {ports: [{port: ops}], from: {{ toJson . }}}
    {{- end }}
    {{- if and .portsFrom $ports }}
    - from: {{ toJson .portsFrom }}
      ports:
        {{- range $ports }}
        - {port: {{ quote .name }}, protocol: {{ .protocol | default "TCP" }}}
        {{- end }}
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
