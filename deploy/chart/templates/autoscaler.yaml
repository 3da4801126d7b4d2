{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- $most := min .maxReplicas $.Values.streams.partitions }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "settle.metadata" (dict "root" $ "role" "consumer") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "settle.name" $ }}-consumer}
  # A replica beyond the partition count would have no work.
  minReplicas: {{ min .minReplicas $most }}
  maxReplicas: {{ $most }}
  metrics:
    - type: External
      external:
        metric:
          name: settle_commands_waiting
          selector:
            matchLabels: {service: {{ include "settle.name" $ }}-consumer}
        target: {type: AverageValue, averageValue: "{{ int .backlogPerReplica }}"}
  # Each change moves partitions, and empties their caches.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 2, periodSeconds: 60}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
