{{- if include "rfork.hasValkey" . }}
{{- $name := include "rfork.name" . }}
{{- $pod := .Values.valkey.pod | default dict }}
# One pod and no disk: heartbeats refill it within seconds.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rfork.metadata" (list . "-valkey") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would give the planners two elections.
  selector:
    matchLabels: {app: {{ $name }}-valkey}
  template:
    metadata: {{- include "rfork.podMetadata" (dict "root" . "component" "valkey" "pod" $pod) | nindent 6 }}
    spec:
      {{- include "rfork.podOptions" (dict "root" . "pod" $pod "defaults" (include "rfork.unprivilegedPod" . | fromYaml)) | nindent 6 }}
      containers:
        - name: valkey
          {{- include "rfork.image" (list . .Values.valkey.image) | nindent 10 }}
          command: [valkey-server, --port, "6379", --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "rfork.secretName" . | quote }}, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          resources: {{- toYaml .Values.valkey.resources | nindent 12 }}
          {{- include "rfork.unprivilegedContainer" . | nindent 10 }}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata: {{- include "rfork.metadata" (list . "-valkey") | nindent 2 }}
spec:
  selector: {app: {{ $name }}-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rfork.metadata" (list . "-valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app: {{ $name }}-valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: {{ $name }}-planner}
      ports:
        - {port: 6379}
{{- end }}
{{- end }}
