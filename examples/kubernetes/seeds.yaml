# What every seed shares, replica or not: a name to be found under, and the policy that guards its ports.
apiVersion: v1
kind: Service
metadata:
  name: rfork-seeds
spec:
  clusterIP: None
  # Pods must see each other while they load, to elect one storage reader and to relay chunks.
  publishNotReadyAddresses: true
  selector: {rfork-seed: "true"}
  ports:
    - {name: rfork, port: 7700} # Rank 0, which names the other ranks.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rfork-seeds
spec:
  podSelector:
    matchLabels: {rfork-seed: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {rfork-seed: "true"}
      ports:
        # Up to 8 ranks. Rank r takes 7700 + 2r for HTTP, and the next port for stream.
        - {port: 7700, endPort: 7715}
        # The engines check no token and accept writes: over TCP, this rule is all that guards them.
        - {port: 15000, endPort: 17000} # Mooncake
        - {port: 17001, endPort: 17256} # NIXL, by UCX_TCP_PORT_RANGE
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 7700, endPort: 7715}
