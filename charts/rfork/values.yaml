# One release serves one model. See docs/reference/kubernetes.md, and examples/ here.

# A Hub id, an object store's URL, or a directory in `volumes`. Replicas need it, and so does a warm seed's checkpoint.
model: ""
# The name that clients ask for. By default it is `model`. Set it, so that clients notice no change of `model`.
servedName: ""
# The hub's branch, tag or commit.
revision: ""

image:
  # Required: built from examples/kubernetes/Dockerfile.
  repository: ""
  # By default the chart's appVersion. It may end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# What every object's name starts with. By default the release's name.
fullnameOverride: ""

# A Secret with the keys `token`, `cache-key` and, for the chart's Valkey, `valkey-password`: each its own
# `openssl rand -hex 32`. With none, Helm generates them once. Argo CD and `helm template` cannot read the
# cluster and would generate new ones each time, so they need this.
existingSecret: ""

# HF_TOKEN, for gated models: the token itself, or a Secret that holds it under `key`.
huggingFace:
  token: ""
  existingSecret: ""
  key: HF_TOKEN

# These seven are for replicas and warm seeds alike.
# Keys of docs/reference/settings.md, such as {max_rate: 10Gbit}. The chart sets addresses, ports and secrets itself.
settings: {}
# NAME: text, or NAME: {secretKeyRef: {name: ..., key: ...}}.
env: {}
envFrom: []
volumes: []
volumeMounts: []
serviceAccountName: ""
# As a pod's spec takes them. They can mount `volumes`, for example to copy the model's small files there.
initContainers: []

replicas:
  # Turn it off where another platform runs the replicas: see docs/reference/platforms.md.
  enabled: true
  # Ignored with `autoscaling`.
  count: 2
  # Their product is the number of ranks in a replica, each on a GPU.
  tensorParallel: 1
  pipelineParallel: 1
  dataParallel: 1
  # The pods that one replica's ranks are spread over. Above 1, it needs LeaderWorkerSet 0.6 or newer.
  nodes: 1
  # Empty for a CPU.
  gpuResource: nvidia.com/gpu
  # More for `vllm serve`, such as [--max-model-len=8192].
  args: []
  # Leave room for the host-memory copy that some models need in order to seed.
  resources:
    requests: {cpu: "4"}
    limits: {memory: 48Gi}
  sharedMemory: 8Gi
  # For a cold start: waiting for a peer, then reading storage, compiling and warming up.
  startupSeconds: 1800
  # When a pod stops: first for replicas that are reading from it, then for its requests.
  drainSeconds: 45
  shutdownSeconds: 30
  # An old replica stays until a new one is ready, so there is always one to fork from. That takes spare GPUs.
  rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  service: {type: ClusterIP, annotations: {}}
  # Each `pod` in this file takes labels, annotations, nodeSelector, tolerations, affinity,
  # topologySpreadConstraints, priorityClassName, runtimeClassName, schedulerName and securityContext.
  pod: {}

# rfork-seed: the model and its compile caches in host memory, on no GPU, before the first replica and after the last.
warmSeed:
  enabled: false
  count: 1
  # Hold the model's checkpoint.
  checkpoint: true
  # Also copy what the replicas offer.
  mirror: false
  # More for `rfork-seed`, such as [--max-memory=20GiB]. With --cache-dir=DIR on a volume, its caches outlast it.
  args: []
  # A whole reference, to use another image than the replicas'.
  image: ""
  # Give it the devices and networks of `rdma` too.
  rdma: false
  # The limit must exceed the model's size, and 2 GiB for the replicas' caches that it keeps.
  resources:
    requests: {cpu: "2"}
    limits: {memory: 24Gi}
  drainSeconds: 45
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  pod: {}

# Without it, pods find each other through DNS alone, and several may read storage at once.
planner:
  enabled: true
  # With `enabled: false`, a planner that runs elsewhere, as HOST:PORT. It needs `existingSecret`, with its token.
  address: ""
  count: 2
  image: ""
  # A Secret whose key `url` is a redis:// or rediss:// URL, to use in place of the chart's Valkey.
  existingStoreSecret: ""
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 512Mi}
  disruptionBudget: {enabled: true, maxUnavailable: 1}
  pod: {}

# The planners' store. A single planner can do without.
valkey:
  enabled: true
  image: valkey/valkey:8
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  pod: {}

# Adds IPC_LOCK, and needs an image that was built with an ENGINE.
rdma:
  enabled: false
  # What the device plugin calls the devices, and how many a pod gets, such as {rdma/hca: 1}.
  resources: {}
  # Multus: NetworkAttachmentDefinitions, as NAME or NAMESPACE/NAME.
  networks: []

networkPolicy:
  enabled: true
  # Who may call vLLM, as the `from` of a NetworkPolicy. Empty is everyone.
  apiFrom: []
  # Further pods that may reach the planner and read from the seeds, such as another platform's or another release's.
  peersFrom: []
  # Who may scrape metrics.
  monitoringFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# A PodMonitor and a PrometheusRule, for the Prometheus Operator.
monitoring:
  enabled: false
  # What your Prometheus selects them by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 30s
  alerts:
    enabled: true
    # RforkSlowStart fires for a replica that forked its weights, and still took longer than this to be ready.
    slowStartSeconds: 600
    # Added to each alert, for routing.
    labels: {}

# A ScaledObject, for KEDA. The upgrade that turns it on resets the count to 1, until KEDA has acted.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  # Required, such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""
  # A TriggerAuthentication, if that Prometheus needs one, and what it supplies.
  authenticationRef: ""
  authModes: bearer
  # Running and waiting requests for each replica.
  targetRequests: 16
  # What counts them. By default vLLM's own metrics, which need `monitoring`.
  query: ""
  # For minReplicas 0: a query that is above 0 while a replica is wanted, such as your gateway's request rate.
  wakeQuery: ""
  # More KEDA triggers, as KEDA takes them. One can stand in for wakeQuery.
  triggers: []
  pollingSeconds: 10
  # Idle time before the last replica goes. Keep it above the time that a replica takes to start.
  cooldownSeconds: 900
