apiVersion: v1
kind: Service
metadata:
  name: {{ include "keylane.name" . }}-api
  labels:
    {{- include "keylane.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "keylane.selector" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - { name: http, port: {{ .Values.port }}, targetPort: http }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "keylane.name" . }}-metrics
  labels:
    {{- include "keylane.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "keylane.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.port }}, targetPort: http }
