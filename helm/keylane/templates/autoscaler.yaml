{{- if .Values.autoscaling.enabled }}
{{- if gt (int .Values.roles.worker.replicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.maxReplicas is less than roles.worker.replicas, which is the least" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "keylane.name" . }}-worker
  labels:
    {{- include "keylane.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "keylane.name" . }}-worker
  minReplicas: {{ max 1 .Values.roles.worker.replicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: keylane_demand
          selector:
            matchLabels: { environment: {{ quote .Values.environment }} }
        target:
          type: AverageValue
          averageValue: {{ int .Values.autoscaling.runsPerWorker | quote }}
{{- end }}
