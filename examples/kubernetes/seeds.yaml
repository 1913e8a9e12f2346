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
        - {port: 17001, endPort: 17256} # NIXL with `insecure`
        # Some network plugins ignore `endPort`, so the ports that these pods use are named one by one too.
        - {port: 7701}
        - {port: 7702}
        - {port: 7703}
        - {port: 15001}
        - {port: 15002}
        - {port: 15003}
        - {port: 15004}
        - {port: 15005}
        - {port: 15006}
        - {port: 15007}
        - {port: 15008}
        - {port: 15009}
        - {port: 15010}
        - {port: 15011}
        - {port: 15012}
        - {port: 15013}
        - {port: 15014}
        - {port: 15015}
        - {port: 15016}
        - {port: 15017}
        - {port: 15018}
        - {port: 15019}
        - {port: 15020}
        - {port: 15021}
        - {port: 15022}
        - {port: 15023}
        - {port: 15024}
        - {port: 15025}
        - {port: 15026}
        - {port: 15027}
        - {port: 15028}
        - {port: 15029}
        - {port: 15030}
        - {port: 15031}
        - {port: 15032}
        - {port: 15033}
        - {port: 15034}
        - {port: 15035}
        - {port: 15036}
        - {port: 15037}
        - {port: 15038}
        - {port: 15039}
        - {port: 15040}
        - {port: 15041}
        - {port: 15042}
        - {port: 15043}
        - {port: 15044}
        - {port: 15045}
        - {port: 15046}
        - {port: 15047}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {port: 7700, endPort: 7999}
        - {port: 7702}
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
