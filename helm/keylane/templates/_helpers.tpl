{{/* Short enough to take a role's name after it. */}}
{{- define "keylane.name" -}}
{{- $name := ternary .Release.Name (printf "%s-keylane" .Release.Name) (contains "keylane" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "keylane.selector" -}}
app.kubernetes.io/name: keylane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "keylane.labels" -}}
{{ include "keylane.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "keylane.kafkaVariable" -}}
KEYLANE_KAFKA_{{ . | replace "." "_" | upper }}
{{- end }}

{{/* A value as a variable's text. Helm alone would write 1000000 as 1e+06. */}}
{{- define "keylane.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}

{{/* The settings that every role has. */}}
{{- define "keylane.settings" -}}
{{- $settings := dict
  "KEYLANE_ENVIRONMENT" .environment
  "KEYLANE_HTTP_ADDRESS" (printf "0.0.0.0:%d" (int .port))
  "KEYLANE_KAFKA_BOOTSTRAP_SERVERS" .kafka.bootstrapServers
  "KEYLANE_LEASE_SECONDS" .leaseSeconds
  "KEYLANE_GRACE_SECONDS" .graceSeconds
  "KEYLANE_RETENTION_DAYS" .retentionDays
  "KEYLANE_WORKER_CAPACITY" .workerCapacity
  "HOME" "/tmp"
}}
{{- with .partitions }}{{ $_ := set $settings "KEYLANE_PARTITIONS" . }}{{ end }}
{{- range $name, $value := .kafka.properties }}
{{- $_ := set $settings (include "keylane.kafkaVariable" $name) $value }}
{{- end }}
{{- range $name, $value := $settings }}
- name: {{ $name }}
  value: {{ include "keylane.text" $value }}
{{- end }}
{{- range $name, $secret := .kafka.secretProperties }}
- name: {{ include "keylane.kafkaVariable" $name }}
  valueFrom: { secretKeyRef: {{ toJson $secret }} }
{{- end }}
{{- end }}
