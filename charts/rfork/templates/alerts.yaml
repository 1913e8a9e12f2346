{{- /* Takes the root, a severity and a summary. */}}
{{- define "rfork.alert" -}}
{{- $labels := dict "severity" (index . 1) "rfork" (include "rfork.name" (first .)) "namespace" (first .).Release.Namespace }}
{{- /* Prometheus reads a label's value as a template. */}}
{{- range $key, $value := (first .).Values.monitoring.alerts.labels }}
  {{- $_ := set $labels $key (ternary (printf "{{ %q }}" $value) $value (contains "{{" $value)) }}
{{- end -}}
labels: {{- toYaml $labels | nindent 2 }}
annotations:
  summary: {{ last . | quote }}
{{- end }}

{{- if and .Values.monitoring.enabled .Values.monitoring.alerts.enabled }}
{{- $name := include "rfork.name" . }}
{{- $job := include "rfork.job" . }}
{{- $replicas := printf `%s, app=~"%s-(replica|worker)"` $job $name }}
{{- $startup := printf "%ds" (int .Values.replicas.startupSeconds) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "rfork.monitoringMetadata" . | nindent 2 }}
spec:
  groups:
    - name: {{ quote $name }}
      # A replica loads once, often before its first scrape, so rate() would miss it. `unless ... offset`
      # keeps what is new in the last half hour.
      rules:
        - alert: RforkDigestFailure
          expr: |-
            rfork_digest_failures_total{ {{- $job }}} > 0
            unless rfork_digest_failures_total{ {{- $job }}} == rfork_digest_failures_total{ {{- $job }}} offset 30m
          {{- include "rfork.alert" (list . "critical" "{{ $labels.pod }} dropped a seed whose bytes did not verify. `rfork explain` there names the seed: restart it.") | nindent 10 }}
        - alert: RforkFellBackToStorage
          {{- $loads := printf `rfork_loads_total{%s, source="storage", reason!="no_seed"}` $job }}
          expr: |-
            {{ $loads }} > 0
            unless {{ $loads }} offset 30m
          {{- include "rfork.alert" (list . "warning" "{{ $labels.pod }} read storage because of {{ $labels.reason }}. `rfork explain` there gives the remedy.") | nindent 10 }}
        - alert: RforkStorageReadAgain
          {{- $read := printf `rfork_time_to_ready_seconds{%s, rank="0", source="storage"}` $job }}
          expr: |-
            count by (model, version) (count by (model, version, pod) ({{ $read }})) > 1
            and count by (model, version) ({{ $read }} unless {{ $read }} offset 30m)
          {{- include "rfork.alert" (list . "warning" "Several running replicas have each read {{ $labels.model }} from storage, and one would have been enough. Run `rfork explain` in the newest.") | nindent 10 }}
        - alert: RforkSlowStart
          {{- $ready := printf `rfork_time_to_ready_seconds{%s, source="peer"}` $job }}
          expr: |-
            max by (pod) ({{ $ready }} unless {{ $ready }} offset 30m) > {{ int .Values.monitoring.alerts.slowStartSeconds }}
          {{- include "rfork.alert" (list . "warning" "{{ $labels.pod }} forked its weights, and still took {{ $value | humanizeDuration }} to be ready. `rfork explain` there shows where the time went.") | nindent 10 }}
        - alert: RforkCacheMiss
          {{- $missed := printf `rfork_start_caches{%s, source=~"origin|off", reason!~"|no_seed|identity_mismatch"}` $job }}
          expr: |-
            count by (pod, cache, reason) ({{ $missed }} unless {{ $missed }} offset 30m)
          {{- include "rfork.alert" (list . "warning" "{{ $labels.pod }} did not get its {{ $labels.cache }} cache from a peer, because of {{ $labels.reason }}. `rfork explain` there gives the remedy.") | nindent 10 }}
        - alert: RforkReplicaNotSeeding
          expr: |-
            rfork_draining{ {{- $replicas }}} == 0
            unless on (instance) rfork_offer_complete{ {{- $job }}, layout!="files"} == 1
          for: {{ $startup }}
          {{- include "rfork.alert" (list . "warning" "{{ $labels.pod }} offers no weights, so no replica can fork from it. `rfork explain` there says why.") | nindent 10 }}
        - alert: RforkReadersQueued
          expr: rfork_queued_readers{ {{- $job }}} > 0
          for: 5m
          {{- include "rfork.alert" (list . "warning" "Replicas are waiting for a place at {{ $labels.pod }}. Raise max_readers or max_rate, or add warm seeds.") | nindent 10 }}
        {{- if and .Values.rdma.enabled (or .Values.warmSeed.rdma (not .Values.warmSeed.enabled)) }}
        - alert: RforkNotOverRdma
          {{- /* Small tensors always go over TCP. */}}
          {{- $streamed := printf `rfork_received_bytes_total{%s, path="tcp"}` $replicas }}
          expr: |-
            {{ $streamed }} > ignoring (transport, path) group_left
              0.1 * sum without (transport, path) (rfork_received_bytes_total{ {{- $replicas }}})
            unless {{ $streamed }} offset 30m
          {{- include "rfork.alert" (list . "warning" "{{ $labels.pod }} read its weights over TCP, though it was given RDMA. Run `rfork doctor` there.") | nindent 10 }}
        {{- end }}
        - alert: RforkMixedVersions
          {{- /* A replica shows no digest until it holds its version. */}}
          expr: |-
            count by (served_name) (count by (served_name, version) (rfork_version{ {{- $replicas }}})) > 1
            or count by (served_name) (count by (served_name, digest) (rfork_version{ {{- $replicas }}, digest!=""})) > 1
          for: 15m
          {{- include "rfork.alert" (list . "warning" "The replicas of {{ $labels.served_name }} run several versions. See `rfork status`.") | nindent 10 }}
        {{- if and .Values.warmSeed.enabled .Values.warmSeed.checkpoint }}
        - alert: RforkWarmSeedEmpty
          expr: absent(rfork_offer_complete{ {{- $job }}, layout!="files", app="{{ $name }}-warm-seed"} == 1)
          for: {{ $startup }}
          {{- include "rfork.alert" (list . "warning" "No warm seed holds the model, so a start from zero would read storage. See the warm seed's log.") | nindent 10 }}
        {{- end }}
        {{- if .Values.planner.enabled }}
        - alert: RforkPlannerDown
          expr: absent(rfork_planner_store_up{ {{- $job }}} == 1)
          for: 5m
          {{- include "rfork.alert" (list . "warning" "No planner is up with a working store. Replicas still fork through DNS, but several may read storage at once.") | nindent 10 }}
        {{- end }}
{{- end }}
