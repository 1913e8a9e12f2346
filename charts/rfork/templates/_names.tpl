{{/* What every object's name starts with. checks.yaml has made sure that it is a DNS label. */}}
{{- define "rfork.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "rfork.secretName" -}}
{{ .Values.existingSecret | default (include "rfork.name" .) }}
{{- end }}

{{/* The `job` label that the Prometheus Operator gives the PodMonitor's targets, as a matcher. */}}
{{- define "rfork.job" -}}
job="{{ .Release.Namespace }}/{{ include "rfork.name" . }}"
{{- end }}

{{/* Takes the root and what follows the name, such as "-planner". */}}
{{- define "rfork.metadata" -}}
{{- $root := first . -}}
name: {{ print (include "rfork.name" $root) (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  app.kubernetes.io/name: rfork
  app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Selects every pod of every replica. */}}
{{- define "rfork.replicaSelector" -}}
{{- $name := include "rfork.name" . -}}
matchExpressions:
  - {key: app, operator: In, values: [{{ $name }}-replica, {{ $name }}-worker]}
{{- end }}

{{/* Selects every pod that offers or reads weights. */}}
{{- define "rfork.seedSelector" -}}
matchExpressions:
  - {key: {{ include "rfork.name" . }}-seed, operator: Exists}
{{- end }}

{{- define "rfork.ranks" -}}
{{- with .Values.replicas }}{{ mul .tensorParallel .pipelineParallel .dataParallel }}{{ end }}
{{- end }}

{{- define "rfork.ranksPerPod" -}}
{{ div (include "rfork.ranks" .) .Values.replicas.nodes }}
{{- end }}

{{/* Mooncake picks ports at random, and an engine that restarts cannot use its own again for a minute. */}}
{{- define "rfork.lastMooncakePort" -}}
{{ include "rfork.ranksPerPod" . | mul 16 | add 15015 }}
{{- end }}

{{/* Empty unless the chart runs Valkey. */}}
{{- define "rfork.hasValkey" -}}
{{- if and .Values.planner.enabled .Values.valkey.enabled (not .Values.planner.existingStoreSecret) }}true{{ end }}
{{- end }}

{{/* With the labels that a Prometheus selects by. */}}
{{- define "rfork.monitoringMetadata" -}}
{{- $metadata := include "rfork.metadata" (list . "") | fromYaml -}}
{{ omit $metadata "labels" | toYaml }}
labels: {{- include "rfork.union" (list "label" $metadata.labels .Values.monitoring.labels) | nindent 2 }}
{{- end }}

{{/* Empty unless the chart runs the replicas. With `--reuse-values`, an earlier release's values lack the key. */}}
{{- define "rfork.hasReplicas" -}}
{{- if dig "enabled" true .Values.replicas }}true{{ end }}
{{- end }}

{{/* Empty unless `replicas.args` gives the served name. */}}
{{- define "rfork.argsNameTheModel" -}}
{{- range .Values.replicas.args }}{{ if regexMatch "^--served[-_]model[-_]name" . }}true{{ end }}{{ end }}
{{- end }}
