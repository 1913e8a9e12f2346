{{- /* Empty before the first install, and wherever Helm does not read the cluster. */}}
{{- $found := lookup "v1" "Secret" .Release.Namespace (include "rfork.secretName" .) }}
{{- $data := $found.data | default dict }}
{{- if and .Values.monitoring.enabled (get $data "token" | b64dec | trim | contains "\n") }}
  {{- fail "Prometheus sends the Secret's whole `token` as one header: move its second line to `token.previous`" }}
{{- end }}
{{- if not .Values.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {{- include "rfork.metadata" (list . "") | nindent 2 }}
  annotations:
    # Or the upgrade that names it as `existingSecret` would delete it.
    helm.sh/resource-policy: keep
data:
  {{- range list "token" "cache-key" "valkey-password" }}
  {{ . }}: {{ get $data . | default (randAlphaNum 64 | b64enc) | quote }}
  {{- end }}
{{- else if $found }}
  {{- $problem := printf "existingSecret %q: %%s. Give each key its own `openssl rand -hex 32`" .Values.existingSecret }}
  {{- $hasValkey := include "rfork.hasValkey" . }}
  {{- range list "token" "cache-key" (and $hasValkey "valkey-password") | compact }}
    {{- if not (get $data . | b64dec | trim) }}{{ fail (printf $problem (printf "it has no `%s`" .)) }}{{ end }}
  {{- end }}
  {{- if eq (get $data "token" | b64dec | trim) (get $data "cache-key" | b64dec | trim) }}
    {{- fail (printf $problem "`cache-key` must differ from `token`, which crosses the network") }}
  {{- end }}
  {{- if and $hasValkey (not (regexMatch "^[A-Za-z0-9._~-]+$" (get $data "valkey-password" | b64dec))) }}
    {{- fail (printf $problem "`valkey-password` goes into a URL, so it takes only letters, digits and ._~-, and no final newline") }}
  {{- end }}
{{- end }}
{{- with .Values.huggingFace.token }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "rfork.metadata" (list $ "-hugging-face") | nindent 2 }}
data:
  {{ quote $.Values.huggingFace.key }}: {{ trim . | b64enc | quote }}
{{- end }}
