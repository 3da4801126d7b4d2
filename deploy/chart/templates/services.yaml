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
{{- if .Values.console.tokenSecret }}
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
