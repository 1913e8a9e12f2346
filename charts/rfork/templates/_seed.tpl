{{/* What a replica's container and a warm seed's share. Takes root, env, resources, gpus, rdma and mounts. */}}
{{- define "rfork.seedContainer" -}}
{{- $values := .root.Values -}}
env: {{- include "rfork.seedEnv" . | trim | nindent 2 }}
{{- with $values.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
{{- $devices := deepCopy (.gpus | default dict) }}
{{- if .rdma }}
  {{- $_ := merge $devices $values.rdma.resources }}
securityContext:
  capabilities: {add: [IPC_LOCK]} # Registering memory with a NIC locks it.
{{- end }}
{{- $resources := .resources | default dict }}
resources:
  {{- with omit $resources "limits" }}{{ toYaml . | nindent 2 }}{{ end }}
  limits: {{- include "rfork.union" (list "resource" $devices $resources.limits) | nindent 4 }}
volumeMounts:
  - {name: rfork-secrets, mountPath: /etc/rfork, readOnly: true}
  - {name: rfork-home, mountPath: /var/lib/rfork}
  {{- with concat (.mounts | default list) ($values.volumeMounts | default list) }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Variables, not flags: `rfork drain` and the other commands then read them too. */}}
{{- define "rfork.seedEnv" -}}
{{- $values := .root.Values }}
{{- $name := include "rfork.name" .root }}
{{- $env := dict
  "RFORK_HOST" (dict "fieldRef" (dict "fieldPath" "status.podIP"))
  "RFORK_LISTEN_PORT" "7700"
  "RFORK_SEEDS" (printf "dns://%s-seeds:7700" $name)
  "RFORK_TOKEN_FILE" "/etc/rfork/token"
  "RFORK_CACHE_KEY_FILE" "/etc/rfork/cache-key"
  "RFORK_REPORT_DIR" "/var/lib/rfork/reports"
  "HOME" "/var/lib/rfork"
  "UCX_TCP_PORT_RANGE" "17001-17256"
}}
{{- if $values.networkPolicy.enabled }}
  {{- $_ := set $env "MC_MIN_RPC_PORT" "15000" }}
  {{- $_ := set $env "MC_MAX_RPC_PORT" (include "rfork.lastMooncakePort" .root) }}
{{- end }}
{{- /* RFORK_SEEDS stays, so that replicas still fork while the planner is down. */}}
{{- if $values.planner.enabled }}{{ $_ := set $env "RFORK_PLANNER" (printf "%s-planner:1223" $name) }}{{ end }}
{{- with $values.planner.address }}{{ $_ := set $env "RFORK_PLANNER" . }}{{ end }}
{{- with $values.huggingFace }}
  {{- if or .token .existingSecret }}
    {{- $secret := .existingSecret | default (printf "%s-hugging-face" $name) }}
    {{- $_ := set $env "HF_TOKEN" (dict "secretKeyRef" (dict "name" $secret "key" .key)) }}
  {{- end }}
{{- end }}
{{- range $key, $value := $values.settings }}
  {{- /* YAML reads a bare `off` as false. */}}
  {{- if and (eq $key "caches") (not $value) }}{{ $value = "off" }}{{ end }}
  {{- $_ := set $env (printf "RFORK_%s" (upper $key)) (ternary $value (toJson $value) (kindIs "string" $value)) }}
{{- end }}
{{- range list .env $values.env }}
  {{- range $key, $value := . }}{{ $_ := set $env $key $value }}{{ end }}
{{- end }}
{{- range $key, $value := $env }}
{{- if kindIs "string" $value }}
- {name: {{ quote $key }}, value: {{ include "rfork.literal" $value }}}
{{- else }}
- name: {{ quote $key }}
  valueFrom: {{- toYaml $value | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}

{{/* The end of a seed's pod spec, which leaves `volumes` open. */}}
{{- define "rfork.seedVolumes" -}}
{{- with .Values.serviceAccountName -}}
serviceAccountName: {{ quote . }}
{{ end -}}
{{- with .Values.initContainers -}}
initContainers: {{- toYaml . | nindent 2 }}
{{ end -}}
volumes:
  - name: rfork-secrets
    {{- include "rfork.secretFiles" (list . "token" "cache-key") | nindent 4 }}
  - name: rfork-home # Downloads, compile caches and reports. It outlives a crashed container.
    emptyDir: {}
  {{- with .Values.volumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
