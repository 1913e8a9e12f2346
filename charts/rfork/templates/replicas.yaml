{{- if include "rfork.hasReplicas" . }}
{{- $name := include "rfork.name" . }}
{{- $replicas := .Values.replicas }}
{{- $multiNode := gt (int $replicas.nodes) 1 }}
apiVersion: {{ ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $multiNode }}
kind: {{ ternary "LeaderWorkerSet" "Deployment" $multiNode }}
metadata: {{- include "rfork.metadata" (list . "-replica") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int $replicas.count }}
  {{- end }}
  {{- if $multiNode }}
  startupPolicy: LeaderCreated # The leader is not ready until its workers have joined.
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml $replicas.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ int $replicas.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "rfork.replicaPod" (dict "root" . "worker" false) | nindent 6 }}
    workerTemplate: {{- include "rfork.replicaPod" (dict "root" . "worker" true) | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: {{ add $replicas.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml $replicas.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {app: {{ $name }}-replica}
  template: {{- include "rfork.replicaPod" (dict "root" . "worker" false) | nindent 4 }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "rfork.metadata" (list . "-inference") | nindent 2 }}
  {{- with $replicas.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $replicas.service.type }}
  selector: {app: {{ $name }}-replica}
  ports:
    - {name: api, port: 8000, targetPort: api}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rfork.metadata" (list $ "-inference") | nindent 2 }}
spec:
  podSelector: {{- include "rfork.replicaSelector" $ | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # The seeds' policy closes these pods, so vLLM's API has to be opened again.
    - ports:
        - {port: 8000}
      {{- if .apiFrom }}
      from: {{- concat .apiFrom (.monitoringFrom | default list) | toYaml | nindent 8 }}
      {{- end }}
    {{- if $multiNode }}
    # NCCL, Gloo and vLLM's queues take any free ports.
    - from:
        - podSelector: {{- include "rfork.replicaSelector" $ | nindent 12 }}
    {{- end }}
{{- end }}
{{- end }}
{{- /* Evicting any pod restarts its whole group, and the unready leader then uses up the budget. */}}
{{- include "rfork.disruptionBudget" (dict "root" . "suffix" "-replica" "budget" $replicas.disruptionBudget
  "selector" (include "rfork.replicaSelector" .)) }}
{{- end }}
