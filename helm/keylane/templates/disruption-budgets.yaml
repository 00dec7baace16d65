{{- range $role, $_ := .Values.roles }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "keylane.name" $ }}-{{ $role }}
  labels:
    {{- include "keylane.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  {{- /* While Kafka is away no pod is ready, and that must not block a drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "keylane.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
