{{- $v := .Values }}
{{- if $v.migration.enabled }}
{{- $own := include "settle.jobValues" (dict "root" $ "job" $v.migration) | fromJson }}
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
    {{- with $v.migration.annotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # It waits for the servers and asks again by itself. A second attempt would
  # outlast Helm's time-out, and hide why the first failed. An eviction is no attempt.
  backoffLimit: 0
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}]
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
            {{- with int64 $v.streams.maxBytes }}
            - --stream-max-bytes={{ . }}
            {{- end }}
{{- end }}
