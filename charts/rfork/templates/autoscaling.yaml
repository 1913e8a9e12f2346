{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- $multiNode := gt (int .Values.replicas.nodes) 1 }}
{{- $job := include "rfork.job" . }}
{{- $requests := printf "sum(vllm:num_requests_running{%s}) + sum(vllm:num_requests_waiting{%s})" $job $job }}
{{- $queries := dict "requests" (dict "query" ($scaling.query | default $requests) "threshold" (toJson $scaling.targetRequests)) }}
{{- /* With a threshold that nothing reaches, it asks for one replica and never for two. */}}
{{- with $scaling.wakeQuery }}{{ $_ := set $queries "wake" (dict "query" . "threshold" "1000000000") }}{{ end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "rfork.metadata" (list . "-replica") | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: {{ ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $multiNode }}
    kind: {{ ternary "LeaderWorkerSet" "Deployment" $multiNode }}
    name: {{ include "rfork.name" . }}-replica
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  pollingInterval: {{ int $scaling.pollingSeconds }}
  cooldownPeriod: {{ int $scaling.cooldownSeconds }}
  triggers:
    {{- range $name, $metadata := $queries }}
    - type: prometheus
      name: {{ $name }}
      metadata: {{- set $metadata "serverAddress" $scaling.prometheusUrl | toYaml | nindent 8 }}
        {{- if $scaling.authenticationRef }}
        authModes: {{ quote $scaling.authModes }}
      authenticationRef: {name: {{ quote $scaling.authenticationRef }}}
        {{- end }}
    {{- end }}
    {{- with $scaling.triggers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
