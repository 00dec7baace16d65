# Keylane and your project, as deploy/Dockerfile builds them. A new tag is a new deployment.
image:
  repository: keylane
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

environment: default
partitions: 0 # 0 takes those of the existing topics, or the default
leaseSeconds: 15
graceSeconds: 60 # for calls in flight when a worker stops
retentionDays: 30
workerCapacity: 1000 # executing runs on one worker
port: 8470

kafka:
  bootstrapServers: kafka:9092
  # librdkafka's properties, such as security.protocol: SASL_SSL.
  properties: {}
  # Those whose values are in a Secret, such as sasl.password: {name: keylane, key: kafka-password}.
  secretProperties: {}

# For the router, the workers and the api. The image needs the extra of each format.
schemaRegistry:
  url: ""
  properties: {} # the client's, such as ssl.ca.location: /etc/keylane/tls/ca.crt
  secretProperties: {} # such as basic.auth.user.info: {name: keylane, key: registry-login}

# Traces. The image needs the extra `otel`.
otel:
  endpoint: "" # http://collector:4318
  properties: {} # any OTEL_ variable: service.name is OTEL_SERVICE_NAME
  secretProperties: {} # such as exporter.otlp.headers: {name: keylane, key: otlp-headers}

# Keys of Secrets that you make. Only the roles that need one are given it.
databaseUrl: { name: keylane, key: database-url }
apiToken: { name: keylane, key: api-token }
# A Secret with certificates, mounted at /etc/keylane/tls.
tlsSecret: ""

# Every worker and api pod must see the same artifacts.
artifacts:
  url: "" # s3://bucket/prefix
  claim: keylane-artifacts # without a URL: an existing ReadWriteMany claim

# For every role. Each role's own `env` and `envFrom` come after these. The last of a name stands.
env: []
envFrom: []

# Besides these, a role takes env, envFrom, nodeSelector, tolerations and affinity.
roles:
  router:
    replicas: 2
    resources: { requests: { cpu: 100m, memory: 256Mi } }
  scheduler:
    replicas: 2
    resources: { requests: { cpu: 100m, memory: 512Mi } }
  worker:
    replicas: 2
    resources: { requests: { cpu: 500m, memory: 512Mi } }
  health:
    replicas: 2
    resources: { requests: { cpu: 100m, memory: 512Mi } }
  api:
    replicas: 2
    resources: { requests: { cpu: 100m, memory: 256Mi } }

serviceAccountName: "" # one of yours, or the name for the one that the chart makes
serviceAccount:
  create: false # annotations imply it
  annotations: {} # such as eks.amazonaws.com/role-arn
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

# These two need the Prometheus Operator. The labels are those by which it selects them.
serviceMonitor:
  enabled: false
  labels: {}
rules:
  enabled: false # they cover every environment, so one release is enough
  labels: {}

# Scales the workers on the external metric keylane_demand: see docs/deploying.md.
autoscaling:
  enabled: false
  maxReplicas: 10 # the least is roles.worker.replicas
  runsPerWorker: 700
