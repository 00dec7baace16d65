{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "keylane.name" . }}
  labels:
    {{- merge (include "keylane.texts" .Values.serviceMonitor.labels | fromJson) (include "keylane.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "keylane.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: http
      relabelings:
        - { action: replace, targetLabel: job, replacement: keylane }
        - { action: replace, targetLabel: environment, replacement: {{ quote .Values.environment }} }
{{- end }}
{{- if .Values.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "keylane.name" . }}
  labels:
    {{- merge (include "keylane.texts" .Values.rules.labels | fromJson) (include "keylane.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/rules.yml" | nindent 2 }}
{{- end }}
