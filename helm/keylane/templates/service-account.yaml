{{- if include "keylane.makesAccount" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "keylane.account" . | quote }}
  labels:
    {{- include "keylane.labels" . | nindent 4 }}
  annotations: {{ include "keylane.texts" .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
{{- end }}
