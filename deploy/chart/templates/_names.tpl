{{/* What each object's name starts with, short enough for the longest suffix. */}}
{{- define "settle.name" -}}
{{- .Values.fullnameOverride | default .Release.Name | replace "." "-" | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{/* The Prometheus job of consumers and relays alike. */}}
{{- define "settle.job" -}}
{{- printf "%s/%s" .Release.Namespace .Release.Name -}}
{{- end -}}

{{- define "settle.selector" -}}
app.kubernetes.io/name: settle
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* Takes root, and perhaps role and further labels. */}}
{{- define "settle.metadata" -}}
name: {{ include "settle.name" .root }}{{ with .role }}-{{ . }}{{ end }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "settle.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  helm.sh/chart: {{ .root.Chart.Name }}-{{ .root.Chart.Version | replace "+" "_" }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* The long-lived roles, with spaces between. */}}
{{- define "settle.roles" -}}
consumer{{ if .Values.relay.enabled }} relay{{ end }}
{{- end -}}

{{- define "settle.image" -}}
{{- required "set image.repository to an image built from the Dockerfile, or to your own" .repository -}}
{{- if kindIs "float64" .tag }}{{ fail "quote the image's tag, or use --set-string: as a number, 2.0 would become 2" }}{{ end -}}
{{- if .digest }}@{{ .digest }}{{ else }}:{{ required "set image.tag or image.digest" .tag }}{{ end -}}
{{- end -}}

{{/* The command that has Settle's subcommands, as JSON. */}}
{{- define "settle.cli" -}}
{{- with .Values.consumer -}}
{{- if and .embedded (not .cli) }}{{ fail "consumer.embedded needs consumer.cli, the program in the image that calls settle.Main" }}{{ end -}}
{{- .cli | default .command | toJson -}}
{{- end -}}
{{- end -}}

{{/* Takes root and a version such as "1.30". It is empty if the cluster is older. */}}
{{- define "settle.atLeast" -}}
{{- if semverCompare (printf ">=%s.0-0" .version) .root.Capabilities.KubeVersion.Version }}true{{ end -}}
{{- end -}}

{{/* The host to listen on. The brackets suit IPv4 as well as IPv6. */}}
{{- define "settle.host" -}}
{{- if .Values.listenOnPodIP }}[$(POD_IP)]{{ end -}}
{{- end -}}
