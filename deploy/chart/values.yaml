# The image of the consumer: one built from the Dockerfile, or your own program
# that calls settle.Main.
image:
  repository: ""
  tag: ""
  digest: "" # wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# What the names of the objects start with, in place of the release's name.
fullnameOverride: ""

# The prefix of subjects and streams, and the schema's name.
# Empty leaves it to the program, whose default is "settle". The relay knows no
# default of yours, so set it if your program does.
settleNamespace: ""

# Secrets are named, never given here. They must exist before the installation.
database:
  secret: settle
  key: DATABASE_URL
  # Keys of one secret. Put sslmode=verify-full in the URL.
  tls: {secret: "", ca: ca.crt, cert: "", key: ""}
nats:
  secret: settle
  key: NATS_URL
  # One at most: the JetStream domain of the streams, as behind a leaf node, or the
  # prefix under which the account imports JetStream's API.
  domain: ""
  apiPrefix: ""
  # The type is creds, nkey or token.
  auth: {secret: "", type: creds, key: nats.creds}
  tls: {secret: "", ca: ca.crt, cert: "", key: ""}
# Where the files from those secrets are mounted.
secretsPath: /etc/settle

# These apply when the streams are created.
streams:
  partitions: 16 # to change it later, run `consumer repartition` first
  replicas: 0 # 0 gives 3 on a NATS cluster, and 1 on a single server
  eventMaxAge: 7d
  maxBytes: 0 # of each stream, for an account that requires a limit; 0 for none

# A job runs the new image's `check` before each upgrade, ahead of the migration. If the
# release would break something or change a decision, the upgrade stops with nothing changed.
check:
  enabled: false
  timeoutSeconds: 240 # keep it below Helm's --timeout
  args: [] # such as --since=1d, or --ignore=events.deposited.channel
  database: {} # what differs from the settings above, for a role that can only read
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}
  # As for the consumer, whose own the jobs do not inherit.
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  initContainers: []
  sidecars: []

# A job creates or upgrades the schema and the streams before each installation
# and upgrade. Turn it off if someone else provisions them.
migration:
  enabled: true
  timeoutSeconds: 240 # for its one attempt, waiting for a server included; keep it below Helm's --timeout
  # What differs from the settings above, so that only the job has an owner's rights.
  database: {}
  nats: {}
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  initContainers: []
  sidecars: []

consumer:
  replicas: 3
  command: [consumer]
  # True if the command calls settle.New and not settle.Main. It then gets only `args`,
  # and must serve /healthz and /readyz on opsPort, as Options.OpsAddr does.
  embedded: false
  cli: [] # with embedded: the program in the image that calls settle.Main, for the jobs
  # Further flags of `run`, such as --max-attempts=5. The migration and
  # `kubectl exec` see only the variables, such as SETTLE_MAX_BODY.
  args: []
  env: []
  envFrom: []
  opsPort: 9090 # probes and metrics
  # How long a stop waits for commits under way. The grace period follows it.
  drainSeconds: 5
  # How long a stopping pod goes on serving, if the console or `ports` give it a Service.
  preStopSeconds: 5
  ports: [] # such as {name: http, containerPort: 8000}; they get the Service NAME-app
  annotations: {} # of the Deployment
  podAnnotations: {} # these two win over those for every pod, below
  podLabels: {}
  # Whole containers. One with no securityContext gets the chart's.
  initContainers: []
  sidecars: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

relay:
  enabled: true
  replicas: 2 # one works, and one stands by
  # What differs from the consumer's image, if that has no outbox-relay.
  image: {}
  command: [outbox-relay]
  args: []
  env: []
  envFrom: []
  opsPort: 9091
  ports: []
  annotations: {}
  podAnnotations: {}
  podLabels: {}
  initContainers: []
  sidecars: []
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# With no token the console listens on each consumer's loopback, for
# `kubectl port-forward`. With one it also gets a Service.
console:
  tokenSecret: ""
  tokenKey: token
  port: 8080

# Listen on the pod's address alone. A service mesh may need it left off.
listenOnPodIP: false

logLevel: info
tracing:
  endpoint: "" # OTLP over HTTP, like http://collector:4318
  sampleRatio: 0.01 # of the commands that come with no trace

# For every pod, the jobs' included.
env: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
serviceAccountName: "" # an existing one; no token is mounted
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Replicas are spread over each of these where the scheduler can.
spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1 # of each Deployment

# Scales the consumers on settle_commands_waiting, which a metrics adapter must
# serve with the label service=RELEASE-consumer. The ServiceMonitor sets that.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 16 # never more than streams.partitions
  backlogPerReplica: 5000

networkPolicy:
  enabled: false
  metricsFrom: [] # peers that may scrape; none if empty
  consoleFrom: []
  portsFrom: [] # peers that may reach consumer.ports and relay.ports
  egress: [] # rules for PostgreSQL, NATS and the like, beside DNS; unrestricted if empty

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar. One dashboard shows every service, so turn
# it on in one release.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
