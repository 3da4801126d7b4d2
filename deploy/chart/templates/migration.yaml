{{- $v := .Values }}
{{- if $v.migration.enabled }}
{{- $own := set (deepCopy $v.consumer) "resources" $v.migration.resources }}
{{- $database := mergeOverwrite (deepCopy $v.database) $v.migration.database }}
{{- $nats := mergeOverwrite (deepCopy $v.nats) $v.migration.nats }}
{{- $pod := dict "root" $ "role" "migrate" "own" $own "database" $database "nats" $nats }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "settle.metadata" $pod | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  # It waits for a server by itself, so a failure is seldom worth repeating.
  backoffLimit: 1
  template:
    metadata:
      {{- include "settle.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "settle.pod" $pod | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{- include "settle.container" $pod | nindent 10 }}
          args:
            - migrate
            - --timeout={{ int $v.migration.timeoutSeconds }}s
            - --partitions={{ int $v.streams.partitions }}
            {{- with int $v.streams.replicas }}
            - --replicas={{ . }}
            {{- end }}
            - --event-max-age={{ $v.streams.eventMaxAge }}
{{- end }}
