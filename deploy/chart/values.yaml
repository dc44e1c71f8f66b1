# Required: the image that you built from the Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs etcd. One is active, and the others stand by.
replicas: 1

# The chart makes no Secret, so no key passes through Helm's history. Secrets may change in place.
tls:
  # Holds tls.crt and tls.key, as from cert-manager. "" turns TLS off.
  secretName: meshgate-tls
  # Holds ca.crt. If set, clients need a certificate from that CA.
  clientCASecretName: ""
tokens:
  # Holds tokens.yaml. "" turns tokens off.
  secretName: meshgate-tokens
# Allows running without TLS, or with neither tokens nor client certificates.
insecure: false

# The SQLite store's volume, unless etcd is used. Choose block storage, not NFS.
# An upgrade cannot change these, as a StatefulSet's claim is fixed. To grow it, edit the claim itself.
volume:
  size: 2Gi
  # "" is the cluster's default class.
  storageClassName: ""

# An etcd cluster that you run.
etcd:
  # HOST:PORT of each member. Giving any turns etcd on.
  endpoints: []
  prefix: meshgate
  # Holds ca.crt, and with clientCertificate also tls.crt and tls.key.
  tlsSecretName: ""
  clientCertificate: false
  # Allows etcd without TLS, which shows communicator IDs to the network.
  insecure: false
  user: ""
  # Holds password.
  passwordSecretName: ""
  # Seconds after which a silent coordinator is replaced.
  lease: 5
  # Seconds of history to keep in all of etcd, or "keep". "" compacts only an etcd that is not shared.
  history: ""

# For jobs with mint=coordinator. The image needs the ranks' release of NCCL or FlagCX.
mint:
  enabled: false
  interface: eth0
  # Each ID listens on one of these. The chart makes them the pod's ip_local_port_range.
  ports: {first: 32768, last: 60999}
  # The ip_local_port_range of the workers, which each ID calls back.
  workerPorts: {first: 32768, last: 60999}

# Peers are written as in a NetworkPolicy. An empty list lets nobody in.
networkPolicy:
  enabled: true
  # Workers and operators. By default, every pod of this namespace.
  clients:
    - podSelector: {}
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # The dashboard has no login. `kubectl port-forward` needs no entry.
  viewers: []

metrics:
  # The prometheus.io/* annotations on the coordinator's pods.
  annotations: true
  # The next two need the Prometheus Operator.
  podMonitor: false
  # A rule file for a PrometheusRule: --set-file metrics.rules=deploy/alerts.yaml
  rules: ""
  # The labels by which your Prometheus selects those two.
  labels: {}

dashboard:
  enabled: false
  # Holds ca.crt and a viewer's token; under mutual TLS also tls.crt and tls.key.
  secretName: meshgate-viewer
  # Names by which browsers reach it, besides localhost, IP addresses and its Service.
  hosts: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

service:
  type: ClusterIP
  annotations: {}
# "[::]" on an IPv6 cluster.
listenHost: 0.0.0.0

# The coordinator uses about one core in a burst of joins, which a CPU limit would only prolong.
resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {memory: 2Gi}
disruptionBudget:
  enabled: true
  # Training outlives the coordinator, so even a lone one may be drained. 0 forbids that.
  maxUnavailable: 1

# More flags for meshgate-coordinator, such as --keepalive=20, and more variables.
extraArgs: []
extraEnv: []
podLabels: {}
podAnnotations: {}

# These apply to the dashboard too. On OpenShift, set the user and the groups to null.
# Elsewhere keep an fsGroup: only root and that group can read the Secrets.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
