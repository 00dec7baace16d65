{{- range $role, $own := .Values.roles }}
{{- $values := $.Values }}
{{- $isWorker := eq $role "worker" }}
{{- $claims := and (has $role (list "worker" "api")) (not $values.artifacts.url) }}
{{- $annotations := deepCopy ($values.podAnnotations | default dict) }}
{{- /* A pod is given its account's cloud role when it is made, so a change must replace it. */}}
{{- with ($values.serviceAccount | default dict).annotations }}
{{- $_ := set $annotations "checksum/service-account" (toJson . | sha256sum) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "keylane.name" $ }}-{{ $role }}
  labels:
    {{- include "keylane.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  {{- if not (and $isWorker $values.autoscaling.enabled) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      {{- /* New runs all start on the new deployment, so its workers come up together. */}}
      maxSurge: {{ ternary "100%" "1" $isWorker }}
  selector:
    matchLabels:
      {{- include "keylane.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      labels:
        {{- include "keylane.selector" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $role }}
      annotations: {{ include "keylane.texts" $annotations }}
    spec:
      {{- /* A Service named keylane-kafka would otherwise set KEYLANE_KAFKA_ variables. */}}
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- /* The pause container then reaps the processes that tools and Chromium leave. */}}
      shareProcessNamespace: {{ $isWorker }}
      {{- /* The grace for calls in flight, and the longest hand-over. */}}
      terminationGracePeriodSeconds: {{ add 65 (ternary $values.graceSeconds 0 $isWorker) }}
      {{- with include "keylane.account" $ }}
      serviceAccountName: {{ quote . }}
      {{- /* Kubernetes would copy it to this older field, from where it returns after a rollback. */}}
      serviceAccount: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      securityContext: {{ toJson $values.podSecurityContext }}
      {{- with pick $own "nodeSelector" "tolerations" "affinity" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "keylane.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $role }}
      containers:
        - name: keylane
          image: "{{ $values.image.repository }}:{{ $values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command: [keylane]
          args: [run, --role, {{ $role }}]
          env:
            {{- include "keylane.env" (dict "values" $values "role" $role) | fromJsonArray | toYaml | nindent 12 }}
          {{- with concat $values.envFrom ($own.envFrom | default list) }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - { name: http, containerPort: {{ $values.port }} }
          {{- /* Only readiness follows Kafka and PostgreSQL: a restart would not bring them back. */}}
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson ($own.resources | default dict) }}
          securityContext: {{ toJson $values.securityContext }}
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: spill, mountPath: /var/tmp }
            {{- if $claims }}
            - { name: artifacts, mountPath: /artifacts }
            {{- end }}
            {{- if $values.tlsSecret }}
            - { name: tls, mountPath: /etc/keylane/tls, readOnly: true }
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        - { name: spill, emptyDir: {} }
        {{- if $claims }}
        - name: artifacts
          persistentVolumeClaim:
            claimName: {{ required "Set artifacts.url or artifacts.claim: a pod's own disk would lose artifacts" $values.artifacts.claim | quote }}
        {{- end }}
        {{- with $values.tlsSecret }}
        - name: tls
          secret: { secretName: {{ quote . }}, defaultMode: 288 } # 0440
        {{- end }}
{{- end }}
