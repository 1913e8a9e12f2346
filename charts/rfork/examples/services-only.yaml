# Only the planner, the warm seed and the secrets, for replicas that another platform runs.
# See docs/reference/platforms.md.
replicas: {enabled: false}
warmSeed: {enabled: true}
networkPolicy:
  peersFrom:
    - podSelector:
        matchLabels: {rfork-peer: "true"}
