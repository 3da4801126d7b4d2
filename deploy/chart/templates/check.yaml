{{- $v := .Values }}
{{- if $v.check.enabled }}
{{- $own := include "settle.jobValues" (dict "root" $ "job" $v.check) | fromJson }}
{{- $database := mergeOverwrite (deepCopy $v.database) $v.check.database }}
{{- $pod := dict "root" $ "role" "check" "own" $own "database" $database "nats" $v.nats }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "settle.metadata" $pod | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1" # before the migration
    helm.sh/hook-delete-policy: before-hook-creation # it stays, since its log holds the warnings
    {{- with $v.check.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ int $v.check.timeoutSeconds }}
  template:
    metadata:
      {{- include "settle.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "settle.pod" $pod | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{- include "settle.container" $pod | nindent 10 }}
          args: {{ prepend $v.check.args "check" | toJson }}
{{- end }}
