{{/* Short enough to take a role's name after it. A Service's has no dot, and starts with a letter. */}}
{{- define "keylane.name" -}}
{{- $name := ternary .Release.Name (printf "%s-keylane" .Release.Name) (contains "keylane" .Release.Name) -}}
{{- $name = ternary (printf "keylane-%s" .Release.Name) $name (regexMatch "^[0-9]" $name) -}}
{{- $name | replace "." "-" | trunc 53 | trimAll "-" -}}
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

{{/* Values that a release before this chart's did not have are missing after --reuse-values. */}}
{{- define "keylane.makesAccount" -}}
{{- with .Values.serviceAccount }}{{ if or .create .annotations }}true{{ end }}{{ end }}
{{- end }}

{{- define "keylane.account" -}}
{{ .Values.serviceAccountName | default (ternary (include "keylane.name" .) "" (eq "true" (include "keylane.makesAccount" .))) }}
{{- end }}

{{/* A value as text, unquoted. Helm alone would write 1000000 as 1e+06. */}}
{{- define "keylane.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* A map of labels or annotations as JSON. Kubernetes takes only text as their values. */}}
{{- define "keylane.texts" -}}
{{- $texts := dict }}
{{- range $name, $value := . }}{{ $_ := set $texts $name (include "keylane.text" $value) }}{{ end }}
{{- toJson $texts }}
{{- end }}

{{/* A container's `env` as JSON, from the values and the role. */}}
{{- define "keylane.env" -}}
{{- $values := .values }}
{{- $registry := $values.schemaRegistry | default dict }}
{{- $otel := $values.otel | default dict }}
{{- $settings := dict
  "KEYLANE_ENVIRONMENT" $values.environment
  "KEYLANE_HTTP_ADDRESS" (printf "0.0.0.0:%d" (int $values.port))
  "KEYLANE_KAFKA_BOOTSTRAP_SERVERS" $values.kafka.bootstrapServers
  "KEYLANE_LEASE_SECONDS" $values.leaseSeconds
  "KEYLANE_GRACE_SECONDS" $values.graceSeconds
  "KEYLANE_RETENTION_DAYS" $values.retentionDays
  "KEYLANE_WORKER_CAPACITY" $values.workerCapacity
  "HOME" "/tmp"
}}
{{- $secrets := dict }}
{{- $families := dict "KEYLANE_KAFKA_" $values.kafka "OTEL_" $otel }}
{{- with $values.partitions }}{{ $_ := set $settings "KEYLANE_PARTITIONS" . }}{{ end }}
{{- with $otel.endpoint }}{{ $_ := set $settings "OTEL_EXPORTER_OTLP_ENDPOINT" . }}{{ end }}
{{- if has .role (list "router" "worker" "api") }}
{{- with $registry.url }}{{ $_ := set $settings "KEYLANE_SCHEMA_REGISTRY_URL" . }}{{ end }}
{{- $_ := set $families "KEYLANE_SCHEMA_REGISTRY_" $registry }}
{{- end }}
{{- if has .role (list "worker" "api") }}
{{- $_ := set $settings "KEYLANE_ARTIFACTS" ($values.artifacts.url | default "/artifacts") }}
{{- $_ := set $secrets "KEYLANE_DATABASE_URL" $values.databaseUrl }}
{{- end }}
{{- if eq .role "api" }}{{ $_ := set $secrets "KEYLANE_API_TOKEN" $values.apiToken }}{{ end }}
{{- range $prefix, $family := $families }}
{{- range $name, $value := $family.properties }}
{{- $_ := set $settings (print $prefix ($name | replace "." "_" | upper)) $value }}
{{- end }}
{{- range $name, $secret := $family.secretProperties }}
{{- $_ := set $secrets (print $prefix ($name | replace "." "_" | upper)) $secret }}
{{- end }}
{{- end }}

{{- $all := list }}
{{- range $name, $value := $settings }}
{{- $all = append $all (dict "name" $name "value" $value) }}
{{- end }}
{{- range $name, $secret := $secrets }}
{{- $all = append $all (dict "name" $name "valueFrom" (dict "secretKeyRef" $secret)) }}
{{- end }}
{{- $all = concat $all $values.env ((get $values.roles .role).env | default list) }}

{{- /* The last of a name stands. A server-side apply refuses a name that is there twice. */}}
{{- $last := dict }}
{{- range $index, $each := $all }}{{ $_ := set $last $each.name $index }}{{ end }}
{{- $env := list }}
{{- range $index, $each := $all }}
{{- if eq $index (get $last $each.name) }}
{{- $each = deepCopy $each }}
{{- if not (kindIs "invalid" $each.value) }}
{{- $_ := set $each "value" (include "keylane.text" $each.value) }}
{{- end }}
{{- $env = append $env $each }}
{{- end }}
{{- end }}
{{- toJson $env }}
{{- end }}
