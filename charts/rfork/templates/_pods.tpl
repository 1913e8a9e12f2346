{{/* A user's text in a command or a variable, where the kubelet would expand $(NAME) and halve $$. */}}
{{- define "rfork.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/* Takes the root and a component's own image, if any. */}}
{{- define "rfork.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
image: {{ last . | default (printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes root, component, pod, and for a seed: seed (its label's value) and rdma. */}}
{{- define "rfork.podMetadata" -}}
{{- $name := include "rfork.name" .root -}}
{{- $labels := dict "app" (printf "%s-%s" $name .component) "app.kubernetes.io/name" "rfork" "app.kubernetes.io/instance" .root.Release.Name -}}
{{- $annotations := dict -}}
{{- if .seed }}
  {{- $_ := set $labels (printf "%s-seed" $name) .seed }}
  {{- with .root.Values.huggingFace.token }}{{ $_ := set $annotations "checksum/hf-token" (sha256sum .) }}{{ end }}
{{- end }}
{{- if and .rdma .root.Values.rdma.networks }}
  {{- $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," .root.Values.rdma.networks) }}
{{- end -}}
labels: {{- include "rfork.union" (list "label" $labels .pod.labels) | nindent 2 }}
{{- if or $annotations .pod.annotations }}
annotations: {{- include "rfork.union" (list "annotation" $annotations .pod.annotations) | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes what the keys are called, the chart's map and the user's. */}}
{{- define "rfork.union" -}}
{{- $all := deepCopy (index . 1) -}}
{{- range $key, $value := index . 2 }}
  {{- if hasKey $all $key }}{{ fail (printf "the chart sets the %s %q itself: remove it from your values" (first $) $key) }}{{ end }}
  {{- $_ := set $all $key $value }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{/* Takes root, pod, and defaults for the keys of pod. */}}
{{- define "rfork.podOptions" -}}
# Or a Service named `vllm` or `rfork-listen` sets VLLM_PORT or RFORK_LISTEN_PORT to tcp://...
enableServiceLinks: false
automountServiceAccountToken: false
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- $options := deepCopy (.defaults | default dict) }}
{{- range $key, $value := omit .pod "labels" "annotations" }}{{ $_ := set $options $key $value }}{{ end }}
{{- with $options }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "rfork.unprivilegedPod" -}}
securityContext: {runAsNonRoot: true, runAsUser: 65534, seccompProfile: {type: RuntimeDefault}}
{{- end }}

{{- define "rfork.unprivilegedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a value of the label `app`. */}}
{{- define "rfork.spreadOverNodes" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: {{ . }}}
{{- end }}

{{/* Takes root, suffix, budget and selector. */}}
{{- define "rfork.disruptionBudget" -}}
{{- if .budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rfork.metadata" (list .root .suffix) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # A pod that never starts must not hold up a node's drain.
  selector: {{- .selector | nindent 4 }}
{{- end }}
{{- end }}

{{/* A volume's source. Takes the root and keys of the Secret, each of which has a `.previous` during a rotation. */}}
{{- define "rfork.secretFiles" -}}
{{- $secret := include "rfork.secretName" (first .) | quote -}}
projected:
  sources:
    {{- range rest . }}
    - secret: {name: {{ $secret }}, items: [{key: {{ . }}, path: {{ . }}}]}
    - secret: {name: {{ $secret }}, items: [{key: {{ . }}.previous, path: {{ . }}.previous}], optional: true}
    {{- end }}
{{- end }}
