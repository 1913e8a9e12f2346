{{- $seed := .Values.warmSeed }}
{{- if $seed.enabled }}
{{- $app := printf "%s-warm-seed" (include "rfork.name" .) }}
{{- $pod := $seed.pod | default dict }}
# Holds the model in host memory, on no GPU, so that even the first replica reads no storage.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rfork.metadata" (list . "-warm-seed") | nindent 2 }}
spec:
  replicas: {{ int $seed.count }}
  progressDeadlineSeconds: {{ add .Values.replicas.startupSeconds 600 }}
  strategy:
    # The new pod fills itself from the old one.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: {{ $app }}}
  template:
    metadata:
      {{- include "rfork.podMetadata" (dict "root" . "component" "warm-seed" "pod" $pod "seed" "true" "rdma" $seed.rdma) | nindent 6 }}
    spec:
      {{- include "rfork.podOptions" (dict "root" . "pod" $pod "defaults" (include "rfork.spreadOverNodes" $app | fromYaml)) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $seed.drainSeconds 15 }}
      containers:
        - name: seed
          {{- include "rfork.image" (list . $seed.image) | nindent 10 }}
          command:
            - rfork-seed
            {{- if $seed.checkpoint }}
            - {{ list .Values.model .Values.revision | compact | join "@" | include "rfork.literal" }}
            {{- end }}
            {{- if $seed.mirror }}
            - --mirror
            {{- end }}
            - --drain-timeout={{ int $seed.drainSeconds }} # On SIGTERM, so it needs no preStop hook.
            {{- range $seed.args }}
            - {{ include "rfork.literal" . }}
            {{- end }}
          {{- include "rfork.seedContainer" (dict "root" . "env" dict "resources" $seed.resources "rdma" $seed.rdma) | nindent 10 }}
          ports:
            - {name: rfork-0, containerPort: 7700}
          startupProbe:
            httpGet: {path: /healthz, port: rfork-0}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: rfork-0}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: rfork-0}
            timeoutSeconds: 5
            failureThreshold: 6
      {{- include "rfork.seedVolumes" . | nindent 6 }}
{{- include "rfork.disruptionBudget" (dict "root" . "suffix" "-warm-seed" "budget" $seed.disruptionBudget
  "selector" (printf "matchLabels: {app: %s}" $app)) }}
{{- end }}
