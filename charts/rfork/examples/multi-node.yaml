# Each replica is two pods of 8 GPUs. Needs LeaderWorkerSet.
replicas:
  tensorParallel: 8
  pipelineParallel: 2
  nodes: 2
  resources:
    requests: {cpu: "32"}
    limits: {memory: 768Gi}
