{{/* A replica's pod template. Takes root, and worker: true for a pod other than the one with rank 0. */}}
{{- define "rfork.replicaPod" -}}
{{- $root := .root }}
{{- $values := $root.Values }}
{{- $replicas := $values.replicas }}
{{- $ranksPerPod := include "rfork.ranksPerPod" $root | int }}
{{- $pod := $replicas.pod | default dict -}}
metadata:
  {{- include "rfork.podMetadata" (dict "root" $root "pod" $pod "rdma" $values.rdma.enabled
    "component" (ternary "worker" "replica" .worker) "seed" (ternary "worker" "true" .worker)) | nindent 2 }}
spec:
  {{- include "rfork.podOptions" (dict "root" $root "pod" $pod) | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $replicas.drainSeconds $replicas.shutdownSeconds 15 }}
  containers:
    - name: vllm
      {{- include "rfork.image" (list $root "") | nindent 6 }}
      command:
        - vllm
        - serve
        - {{ include "rfork.literal" $values.model }}
        {{- with $values.revision }}
        - {{ include "rfork.literal" (print "--revision=" .) }}
        {{- end }}
        {{- if not (include "rfork.argsNameTheModel" $root) }}
        - {{ include "rfork.literal" (print "--served-model-name=" ($values.servedName | default $values.model)) }}
        {{- end }}
        - --load-format=rfork
        - --tensor-parallel-size={{ int $replicas.tensorParallel }}
        - --pipeline-parallel-size={{ int $replicas.pipelineParallel }}
        - --data-parallel-size={{ int $replicas.dataParallel }}
        - --shutdown-timeout={{ int $replicas.shutdownSeconds }}
        {{- /* The start-up probe is the limit. A constant, because it is part of vLLM's compile cache key. */}}
        {{- $env := dict "VLLM_ENGINE_READY_TIMEOUT_S" "86400" "VLLM_HOST_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP")) }}
        {{- if gt (int $replicas.nodes) 1 }}
        {{- /* The pod network, which every pod of the group is on, whatever Multus adds. */}}
        {{- $_ := merge $env (dict "NCCL_SOCKET_IFNAME" "eth0" "GLOO_SOCKET_IFNAME" "eth0") }}
        - --distributed-executor-backend=mp
        - --nnodes={{ int $replicas.nodes }}
        - --node-rank=$(LWS_WORKER_INDEX)
        - --master-addr={{ ternary "$(LWS_LEADER_ADDRESS)" "$(RFORK_HOST)" .worker }}
        {{- end }}
        - {{ ternary "--headless" "--port=8000" .worker }}
        {{- range $replicas.args }}
        - {{ include "rfork.literal" . }}
        {{- end }}
      {{- $gpus := ternary (dict $replicas.gpuResource $ranksPerPod) dict (ne $replicas.gpuResource "") }}
      {{- include "rfork.seedContainer" (dict "root" $root "env" $env "resources" $replicas.resources "gpus" $gpus
        "rdma" $values.rdma.enabled "mounts" (list (dict "name" "shared-memory" "mountPath" "/dev/shm"))) | nindent 6 }}
      {{- if .worker }}
      # Workers share a template, so each lists the ranks of all. They have no API to probe.
      ports:
        {{- range untilStep $ranksPerPod (include "rfork.ranks" $root | int) 1 }}
        - {name: rfork-{{ . }}, containerPort: {{ add 7700 (mul 2 .) }}}
        {{- end }}
      {{- else }}
      ports:
        - {name: api, containerPort: 8000}
        # One for each rank's HTTP port, so that Prometheus finds them.
        {{- range until $ranksPerPod }}
        - {name: rfork-{{ . }}, containerPort: {{ add 7700 (mul 2 .) }}}
        {{- end }}
      # vLLM's own route, not rfork's /readyz: a replica that cannot seed still serves requests.
      startupProbe:
        httpGet: {path: /health, port: api}
        periodSeconds: 1
        failureThreshold: {{ int $replicas.startupSeconds }}
      readinessProbe:
        httpGet: {path: /health, port: api}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /health, port: api}
        timeoutSeconds: 5
        failureThreshold: 6
      {{- end }}
      lifecycle:
        preStop:
          exec:
            command: [rfork, drain, --timeout={{ int $replicas.drainSeconds }}]
  {{- include "rfork.seedVolumes" $root | nindent 2 }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ quote $replicas.sharedMemory }}}
{{- end }}
