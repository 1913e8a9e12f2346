# What every seed shares, replica or not: a name to be found under, and the policy that guards its ports.
apiVersion: v1
kind: Service
metadata: {{- include "rfork.metadata" (list . "-seeds") | nindent 2 }}
spec:
  clusterIP: None
  # Pods must see each other while they load, to elect one storage reader and to relay chunks.
  publishNotReadyAddresses: true
  selector: { {{- include "rfork.name" . }}-seed: "true"}
  ports:
    - {name: rfork, port: 7700} # Rank 0, which names the other ranks.
{{- if .Values.networkPolicy.enabled }}
{{- $afterRanks := include "rfork.ranks" . | mul 2 | add 7700 | int }}
{{- $afterMooncake := include "rfork.lastMooncakePort" . | add1 | int }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rfork.metadata" (list . "-seeds") | nindent 2 }}
spec:
  podSelector: {{- include "rfork.seedSelector" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{- include "rfork.seedSelector" . | nindent 12 }}
        {{- with .Values.networkPolicy.peersFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        # Rank r takes 7700 + 2r for HTTP, and the next port for stream.
        - {port: 7700, endPort: 7999}
        # The engines check no token and accept writes, so this rule backs up rfork's own filter.
        - {port: 15000, endPort: 17000} # Mooncake
        - {port: 17001, endPort: 17256} # NIXL with `insecure`
        # Some network plugins ignore `endPort`, so the ports that these pods use are named one by one too.
        {{- range concat (untilStep 7701 $afterRanks 1) (untilStep 15001 $afterMooncake 1) }}
        - {port: {{ . }}}
        {{- end }}
    {{- with .Values.networkPolicy.monitoringFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {port: 7700, endPort: 7999}
        {{- range untilStep 7702 $afterRanks 2 }}
        - {port: {{ . }}}
        {{- end }}
    {{- end }}
{{- end }}
