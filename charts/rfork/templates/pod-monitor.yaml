{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.enabled }}
{{- $name := include "rfork.name" . }}
{{- $ranksPerPod := include "rfork.ranksPerPod" . | int }}
{{- $authorization := dict "credentials" (dict "name" (include "rfork.secretName" .) "key" "token") | toJson }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rfork.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchExpressions:
      - key: app
        operator: In
        values: [{{ $name }}-replica, {{ $name }}-worker, {{ $name }}-warm-seed, {{ $name }}-planner]
  podTargetLabels: [app]
  podMetricsEndpoints:
    - port: api
      interval: {{ $monitoring.interval }}
    {{- if .Values.planner.enabled }}
    - port: rfork-planner
      interval: {{ $monitoring.interval }}
      authorization: {{ $authorization }}
    {{- end }}
    {{- range include "rfork.ranks" . | int | until }}
    - port: rfork-{{ . }}
      interval: {{ $monitoring.interval }}
      authorization: {{ $authorization }}
      {{- if ge . $ranksPerPod }}
      relabelings: # Every worker lists this port, and one listens on it.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_leaderworkerset_sigs_k8s_io_worker_index]
          regex: "{{ div . $ranksPerPod }}"
      {{- end }}
    {{- end }}
{{- end }}
