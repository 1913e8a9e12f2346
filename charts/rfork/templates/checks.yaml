{{- /* What values.schema.json cannot say, or cannot say with a remedy. It renders nothing. */}}
{{- $replicas := .Values.replicas }}

{{- $hasReplicas := include "rfork.hasReplicas" . }}
{{- if and (not .Values.model) (or $hasReplicas (and .Values.warmSeed.enabled .Values.warmSeed.checkpoint)) }}
  {{- fail "set `model` to a hub id, an object store's URL or a folder" }}
{{- end }}
{{- if and .Values.revision (or (hasPrefix "/" .Values.model) (contains "://" .Values.model)) }}
  {{- fail "`revision` is for a hub id, and `model` is a folder or a URL: remove it" }}
{{- end }}
{{- if not .Values.image.repository }}
  {{- fail "set `image.repository` to an image built from examples/kubernetes/Dockerfile" }}
{{- end }}
{{- /* LeaderWorkerSet adds up to 17 characters to NAME-replica, in a label of at most 63. */}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,36}[a-z0-9])?$" (include "rfork.name" .)) }}
  {{- fail (printf "%q cannot start a Service's name: set `fullnameOverride` to at most 38 lower-case letters, digits and dashes, starting with a letter" (include "rfork.name" .)) }}
{{- end }}
{{- if and .Values.servedName (include "rfork.argsNameTheModel" .) }}
  {{- fail "set `servedName` or --served-model-name in `replicas.args`, not both" }}
{{- end }}
{{- if and .Values.autoscaling.enabled (not $hasReplicas) }}
  {{- fail "`autoscaling` scales the chart's own replicas: turn it off, or `replicas.enabled` on" }}
{{- end }}
{{- if and .Values.planner.address .Values.planner.enabled }}
  {{- fail "`planner.address` names a planner that runs elsewhere: set `planner.enabled` to false" }}
{{- end }}
{{- if and .Values.planner.address (not .Values.existingSecret) }}
  {{- fail "the planner at `planner.address` would refuse a new token: name the Secret that has its token as `existingSecret`" }}
{{- end }}
{{- if and .Values.huggingFace.token .Values.huggingFace.existingSecret }}
  {{- fail "set `huggingFace.token` or `huggingFace.existingSecret`, not both" }}
{{- end }}
{{- range $name, $_ := .Values.env }}
  {{- if hasPrefix "RFORK_" $name }}
    {{- fail (printf "`env.%s`: give rfork's settings under `settings`, where they are checked" $name) }}
  {{- else if has $name (list "UCX_TCP_PORT_RANGE" "MC_MIN_RPC_PORT" "MC_MAX_RPC_PORT") | and $.Values.networkPolicy.enabled }}
    {{- fail (printf "`env.%s` would move ports that the network policy names: remove it, or turn `networkPolicy` off" $name) }}
  {{- end }}
{{- end }}

{{- $ranks := include "rfork.ranks" . | int }}
{{- if gt $ranks 150 }}
  {{- fail (printf "a replica has %d ranks, and the chart has ports for 150: lower `replicas.dataParallel`, and raise `replicas.count`" $ranks) }}
{{- end }}
{{- if mod $ranks $replicas.nodes }}
  {{- fail (printf "`replicas.nodes` (%d) must divide tensorParallel x pipelineParallel x dataParallel (%d)" (int $replicas.nodes) $ranks) }}
{{- end }}
{{- $ranksPerEngine := mul $replicas.tensorParallel $replicas.pipelineParallel }}
{{- $ranksPerPod := include "rfork.ranksPerPod" . | int | max 1 }}
{{- if and (mod $ranksPerEngine $ranksPerPod) (mod $ranksPerPod $ranksPerEngine) }}
  {{- fail "one of `replicas.nodes` and `replicas.dataParallel` must divide the other, or vLLM cannot place its engines" }}
{{- end }}
{{- if and (has (toString $replicas.rollingUpdate.maxSurge) (list "0" "0%")) (has (toString $replicas.rollingUpdate.maxUnavailable) (list "0" "0%")) }}
  {{- fail "`replicas.rollingUpdate`: with a maxSurge of 0, maxUnavailable must be at least 1" }}
{{- end }}
{{- $waitTimeout := get (.Values.settings | default dict) "wait_timeout" | default 300 | int }}
{{- if le (int $replicas.startupSeconds) $waitTimeout }}
  {{- fail (printf "`replicas.startupSeconds` must exceed `settings.wait_timeout` (%d), with time left to read storage and compile" $waitTimeout) }}
{{- end }}
{{- $valueOfFlag := dict
  "--tensor-parallel-size" "replicas.tensorParallel" "-tp" "replicas.tensorParallel"
  "--pipeline-parallel-size" "replicas.pipelineParallel" "-pp" "replicas.pipelineParallel"
  "--data-parallel-size" "replicas.dataParallel" "-dp" "replicas.dataParallel"
  "--nnodes" "replicas.nodes" "-n" "replicas.nodes" "--node-rank" "replicas.nodes" "-r" "replicas.nodes"
  "--master-addr" "replicas.nodes" "--headless" "replicas.nodes"
  "--model" "model" "--revision" "revision" "--shutdown-timeout" "replicas.shutdownSeconds"
  "--load-format" "settings.storage_format" "--model-loader-extra-config" "settings"
}}
{{- range $replicas.args }}
  {{- $flag := regexFind "^[^=. ]*" . | replace "_" "-" }}
  {{- if hasKey $valueOfFlag $flag }}
    {{- fail (printf "`replicas.args` has %s: set `%s` instead" $flag (get $valueOfFlag $flag)) }}
  {{- else if eq $flag "--port" }}
    {{- fail "`replicas.args` has --port, but the probes, the Service and the network policy use 8000: remove it" }}
  {{- end }}
{{- end }}
{{- range concat ($replicas.args | default list) (.Values.warmSeed.args | default list) }}
  {{- with regexFind `^--?[\w.-]+\s` . }}
    {{- fail (printf "in `args`, a space does not separate %s from its value: write %s=VALUE" (trim .) (trim .)) }}
  {{- end }}
{{- end }}

{{- with .Values.warmSeed }}
  {{- if and .enabled (not .checkpoint) (not .mirror) }}
    {{- fail "a warm seed would hold nothing: set `warmSeed.checkpoint` or `warmSeed.mirror`" }}
  {{- end }}
  {{- if and .enabled .rdma (not $.Values.rdma.enabled) }}
    {{- fail "`warmSeed.rdma` needs `rdma.enabled`" }}
  {{- end }}
{{- end }}
{{- with .Values.planner }}
  {{- if and .enabled (gt (int .count) 1) (not .existingStoreSecret) (not $.Values.valkey.enabled) }}
    {{- fail "several planners need a store: set `valkey.enabled` or `planner.existingStoreSecret`, or `planner.count` to 1" }}
  {{- end }}
{{- end }}
{{- if and .Values.rdma.enabled (not .Values.rdma.resources) }}
  {{- fail "set `rdma.resources` to what your device plugin offers, such as {rdma/hca: 1}: `kubectl describe node` lists it under Allocatable" }}
{{- end }}

{{- with .Values.autoscaling }}
{{- if .enabled }}
  {{- if not .prometheusUrl }}
    {{- fail "set `autoscaling.prometheusUrl`, such as http://prometheus-operated.monitoring:9090" }}
  {{- end }}
  {{- if not (or .query $.Values.monitoring.enabled) }}
    {{- fail "`autoscaling` reads vLLM's metrics: set `monitoring.enabled`, or your own `autoscaling.query`" }}
  {{- end }}
  {{- if gt (int .minReplicas) (int .maxReplicas) }}
    {{- fail "`autoscaling.minReplicas` is above `autoscaling.maxReplicas`" }}
  {{- end }}
  {{- if and (eq (int .minReplicas) 0) (not (or .wakeQuery .triggers)) }}
    {{- fail "with no replica, vLLM has no metrics, and nothing would start one: set `autoscaling.wakeQuery` or `autoscaling.triggers`" }}
  {{- end }}
{{- end }}
{{- end }}
