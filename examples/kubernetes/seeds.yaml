# Written by render.sh, from charts/rfork/templates/seeds.yaml.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "rfork-seeds"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  podSelector:
    matchExpressions:
      - {key: rfork-seed, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: rfork-seed, operator: Exists}
      ports:
        # Rank r takes 7700 + 2r for HTTP, and the next port for stream.
        - {port: 7700, endPort: 7999}
        # The engines check no token and accept writes, so this rule backs up rfork's own filter.
        - {port: 15000, endPort: 17000} # Mooncake
        - {port: 17001, endPort: 17256} # NIXL, which takes any free port without UCX_TCP_PORT_RANGE
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {port: 7700, endPort: 7999}
---
# What every seed shares, replica or not: a name to be found under, and the policy that guards its ports.
apiVersion: v1
kind: Service
metadata:
  name: "rfork-seeds"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  clusterIP: None
  # Pods must see each other while they load, to elect one storage reader and to relay chunks.
  publishNotReadyAddresses: true
  selector: {rfork-seed: "true"}
  ports:
    - {name: rfork, port: 7700} # Rank 0, which names the other ranks.
