{{/*
What all pods share. Each template takes a dict of root, role, own (the role's
values), and database and nats (the settings that the role connects with).
*/}}

{{- define "settle.podMetadata" -}}
labels:
  {{- mergeOverwrite (dict) .root.Values.podLabels .own.podLabels (include "settle.selector" . | fromYaml) | toYaml | nindent 2 }}
{{- with mergeOverwrite (dict) .root.Values.podAnnotations .own.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end -}}

{{/* The values of a job's pod, as JSON: the consumer's, but for what each role has of its own. Takes root and job. */}}
{{- define "settle.jobValues" -}}
{{- if and .job.sidecars (not (include "settle.atLeast" (dict "root" .root "version" "1.29"))) -}}
{{- fail "a job's sidecars need Kubernetes 1.29, since on an older one they would keep the job from ending" -}}
{{- end -}}
{{- $own := set (deepCopy .root.Values.consumer) "command" (include "settle.cli" .root | fromJsonArray) -}}
{{- range $field := list "resources" "podLabels" "podAnnotations" "initContainers" "sidecars" -}}
{{- $own = set $own $field (get $.job $field) -}}
{{- end -}}
{{- toJson $own -}}
{{- end -}}

{{/* A container of the user's, as JSON. Takes root and container. With no securityContext it gets the chart's. */}}
{{- define "settle.further" -}}
{{- $container := deepCopy .container -}}
{{- if not (hasKey $container "securityContext") }}{{ $container = set $container "securityContext" .root.Values.securityContext }}{{ end -}}
{{- toJson $container -}}
{{- end -}}

{{- define "settle.pod" -}}
{{- $v := .root.Values -}}
# A Service named settle-nats would set SETTLE_NATS_PORT, and SETTLE_* are our settings.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {{ toJson $v.podSecurityContext }}
{{- range $field := list "serviceAccountName" "priorityClassName" "imagePullSecrets" }}
{{- with get $v $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $.own $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- /* A native sidecar starts before the other containers, and stops after them. */}}
{{- $first := list }}
{{- if include "settle.atLeast" (dict "root" .root "version" "1.29") }}
{{- range .own.sidecars }}{{ $first = append $first (set (deepCopy .) "restartPolicy" "Always") }}{{ end }}
{{- end }}
{{- with concat $first (.own.initContainers | default list) }}
initContainers:
  {{- range . }}
  - {{ include "settle.further" (dict "root" $.root "container" .) }}
  {{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
  {{- range $name, $files := include "settle.files" . | fromYaml }}
  - name: {{ $name }}
    secret:
      secretName: {{ $files.secret | quote }}
      defaultMode: 288 # 0440
      items:
        {{- range $variable, $key := $files.keys }}
        {{- if $key }}
        - {key: {{ $key | quote }}, path: {{ lower $variable }}}
        {{- end }}
        {{- end }}
  {{- end }}
  {{- range $v.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* The secrets that are mounted, and for each the variables that name its files. */}}
{{- define "settle.files" -}}
{{- with .database.tls }}{{ if .secret }}
database-tls: {{ dict "secret" .secret "keys" (dict "PGSSLROOTCERT" .ca "PGSSLCERT" .cert "PGSSLKEY" .key) | toJson }}
{{- end }}{{ end }}
{{- with .nats.tls }}{{ if .secret }}
nats-tls: {{ dict "secret" .secret "keys" (dict "SETTLE_NATS_CA" .ca "SETTLE_NATS_CERT" .cert "SETTLE_NATS_KEY" .key) | toJson }}
{{- end }}{{ end }}
{{- with .nats.auth }}{{ if and .secret (ne .type "token") }}
nats-auth: {{ dict "secret" .secret "keys" (dict (printf "SETTLE_NATS_%s" (upper .type)) .key) | toJson }}
{{- end }}{{ end }}
{{- end -}}

{{- define "settle.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom: {secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}}
{{- end -}}

{{- define "settle.container" -}}
{{- $v := .root.Values -}}
{{- $files := include "settle.files" . | fromYaml -}}
{{- $image := deepCopy $v.image -}}
{{- with .own.image }}
{{- /* The consumer's digest cannot be that of another image. */}}
{{- if or .repository .tag }}{{ $image = set $image "digest" "" }}{{ end }}
{{- $image = mergeOverwrite $image . }}
{{- end -}}
name: {{ .role }}
image: {{ include "settle.image" $image | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
command: {{ toJson .own.command }}
securityContext: {{ toJson $v.securityContext }}
resources: {{ toJson .own.resources }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- range $name, $_ := $files }}
  - {name: {{ $name }}, mountPath: {{ printf "%s/%s" $v.secretsPath $name | quote }}, readOnly: true}
  {{- end }}
  {{- range $v.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- with .own.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: SETTLE_LOG_LEVEL, value: {{ $v.logLevel }}}
  {{- with $v.settleNamespace }}
  - {name: SETTLE_NAMESPACE, value: {{ quote . }}}
  {{- end }}
  {{- include "settle.fromSecret" (list "DATABASE_URL" .database.secret .database.key) | nindent 2 }}
  {{- include "settle.fromSecret" (list "NATS_URL" .nats.secret .nats.key) | nindent 2 }}
  {{- with .nats.domain }}
  - {name: SETTLE_NATS_DOMAIN, value: {{ quote . }}}
  {{- end }}
  {{- with .nats.apiPrefix }}
  - {name: SETTLE_NATS_API_PREFIX, value: {{ quote . }}}
  {{- end }}
  {{- if and .nats.auth.secret (eq .nats.auth.type "token") }}
  {{- include "settle.fromSecret" (list "SETTLE_NATS_TOKEN" .nats.auth.secret .nats.auth.key) | nindent 2 }}
  {{- end }}
  {{- range $name, $mounted := $files }}
  {{- range $variable, $key := $mounted.keys }}
  {{- if $key }}
  - {name: {{ $variable }}, value: {{ printf "%s/%s/%s" $v.secretsPath $name (lower $variable) | quote }}}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- if and (eq .role "consumer") $v.console.tokenSecret }}
  {{- include "settle.fromSecret" (list "SETTLE_ADMIN_TOKEN" $v.console.tokenSecret $v.console.tokenKey) | nindent 2 }}
  {{- end }}
  {{- with $v.tracing.endpoint }}
  - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
  - {name: OTEL_SERVICE_NAME, value: {{ include "settle.name" $.root }}-{{ $.role }}}
  - {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
  - {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $v.tracing.sampleRatio }}}
  {{- end }}
  {{- range concat $v.env .own.env }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}
