{{- $v := .Values }}
{{- range $role := include "settle.roles" . | splitList " " }}
{{- $own := get $v $role }}
{{- $pod := dict "root" $ "role" $role "own" $own "database" $v.database "nats" $v.nats }}
{{- $console := and (eq $role "consumer") $v.console.tokenSecret }}
{{- $delay := 0 }}
{{- if and (eq $role "consumer") (or $console $own.ports) }}{{ $delay = int $own.preStopSeconds }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "settle.metadata" $pod | nindent 2 }}
  {{- with $own.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if not (and (eq $role "consumer") $v.autoscaling.enabled) }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # A new replica takes its share of the partitions before an old one leaves.
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "settle.selector" $pod | nindent 6 }}
  template:
    metadata:
      {{- include "settle.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "settle.pod" $pod | nindent 6 }}
      # The delay and the drain, then time to give up the leases and flush acks and spans.
      terminationGracePeriodSeconds: {{ add $delay (get $own "drainSeconds" | int) 25 }}
      {{- with $v.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "settle.selector" $pod | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - {{- include "settle.container" $pod | nindent 10 }}
          {{- if $own.embedded }}
          args: {{ toJson $own.args }}
          {{- else }}
          args:
            - run
            - --migrate=false
            - "--ops-addr={{ include "settle.host" $ }}:{{ int $own.opsPort }}"
            {{- if eq $role "consumer" }}
            - --partitions={{ int $v.streams.partitions }}
            - --drain-timeout={{ int $own.drainSeconds }}s
            {{- end }}
            {{- if $console }}
            - "--admin-addr={{ include "settle.host" $ }}:{{ int $v.console.port }}"
            {{- else if and (eq $role "consumer") (ne (int $v.console.port) 8080) }}
            {{- /* Left to its default, the console gives way to a sidecar that has the port. */}}
            - --admin-addr=127.0.0.1:{{ int $v.console.port }}
            {{- end }}
            {{- range $own.args }}
            - {{ quote . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: ops, containerPort: {{ int $own.opsPort }}}
            {{- if $console }}
            - {name: console, containerPort: {{ int $v.console.port }}}
            {{- end }}
            {{- range $own.ports }}
            - {{ toJson . }}
            {{- end }}
          {{- if $delay }}
          # A Service goes on sending requests for a moment after a pod is told to stop.
          lifecycle:
            preStop:
              {{- if include "settle.atLeast" (dict "root" $ "version" "1.30") }}
              sleep: {seconds: {{ $delay }}}
              {{- else }}
              exec: {command: {{ concat (include "settle.cli" $ | fromJsonArray) (list "sleep" (printf "%ds" $delay)) | toJson }}}
              {{- end }}
          {{- end }}
          # /healthz answers from the start and through an outage, so no startup probe is needed.
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 3
            timeoutSeconds: 3
        {{- if not (include "settle.atLeast" (dict "root" $ "version" "1.29")) }}
        {{- range $own.sidecars }}
        - {{ include "settle.further" (dict "root" $ "container" .) }}
        {{- end }}
        {{- end }}
{{- if $v.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "settle.metadata" $pod | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $v.podDisruptionBudget.maxUnavailable }}
  # In an outage no pod is ready, and that must not block the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "settle.selector" $pod | nindent 6 }}
{{- end }}
{{- end }}
