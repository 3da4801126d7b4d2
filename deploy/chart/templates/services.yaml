{{- range $role := include "settle.roles" . | splitList " " }}
{{- $service := dict "root" $ "role" $role }}
---
# For scraping, which matters most when a pod is not ready.
apiVersion: v1
kind: Service
metadata:
  {{- include "settle.metadata" $service | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "settle.selector" $service | nindent 4 }}
  ports:
    - {name: ops, port: {{ int (get $.Values $role).opsPort }}, targetPort: ops}
{{- end }}
{{- with .Values.consumer.ports }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "settle.metadata" (dict "root" $ "role" "app") | nindent 2 }}
spec:
  selector:
    {{- include "settle.selector" (dict "root" $ "role" "consumer") | nindent 4 }}
  ports:
    {{- range . }}
    - {name: {{ quote .name }}, port: {{ int .containerPort }}, targetPort: {{ quote .name }}, protocol: {{ .protocol | default "TCP" }}}
    {{- end }}
{{- end }}
{{- if .Values.console.tokenSecret }}
{{- if .Values.consumer.embedded }}
{{- fail "console.tokenSecret is for the console of settle.Main: an embedding program serves its own, on one of consumer.ports" }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "settle.metadata" (dict "root" $ "role" "console") | nindent 2 }}
spec:
  sessionAffinity: ClientIP
  selector:
    {{- include "settle.selector" (dict "root" $ "role" "consumer") | nindent 4 }}
  ports:
    - {name: console, port: {{ int .Values.console.port }}, targetPort: console}
{{- end }}
