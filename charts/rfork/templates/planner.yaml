{{- $planner := .Values.planner }}
{{- if $planner.enabled }}
{{- $name := include "rfork.name" . }}
{{- $app := printf "%s-planner" $name }}
{{- $pod := $planner.pod | default dict }}
{{- $defaults := merge (include "rfork.unprivilegedPod" . | fromYaml) (include "rfork.spreadOverNodes" $app | fromYaml) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rfork.metadata" (list . "-planner") | nindent 2 }}
spec:
  replicas: {{ int $planner.count }}
  {{- if not (or $planner.existingStoreSecret (include "rfork.hasValkey" .)) }}
  strategy:
    # Two at once, with no store between them, would hold two elections.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  selector:
    matchLabels: {app: {{ $app }}}
  template:
    metadata: {{- include "rfork.podMetadata" (dict "root" . "component" "planner" "pod" $pod) | nindent 6 }}
    spec:
      {{- include "rfork.podOptions" (dict "root" . "pod" $pod "defaults" $defaults) | nindent 6 }}
      containers:
        - name: planner
          {{- include "rfork.image" (list . $planner.image) | nindent 10 }}
          command: [rfork-planner, --host=$(POD_IP), --port=1223, --token-file=/etc/rfork/token]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if $planner.existingStoreSecret }}
            - name: RFORK_PLANNER_STORE
              valueFrom:
                secretKeyRef: {name: {{ quote $planner.existingStoreSecret }}, key: url}
            {{- else if include "rfork.hasValkey" . }}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "rfork.secretName" . | quote }}, key: valkey-password}
            - name: RFORK_PLANNER_STORE
              value: redis://:$(VALKEY_PASSWORD)@{{ $name }}-valkey:6379/0
            {{- end }}
          ports:
            - {name: rfork-planner, containerPort: 1223}
          resources: {{- toYaml $planner.resources | nindent 12 }}
          {{- include "rfork.unprivilegedContainer" . | nindent 10 }}
          readinessProbe:
            httpGet: {path: /healthz, port: rfork-planner}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: rfork-planner}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: token, mountPath: /etc/rfork, readOnly: true}
      volumes:
        - name: token
          {{- include "rfork.secretFiles" (list . "token") | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "rfork.metadata" (list . "-planner") | nindent 2 }}
spec:
  selector: {app: {{ $app }}}
  ports:
    - {name: http, port: 1223, targetPort: rfork-planner}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rfork.metadata" (list . "-planner") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app: {{ $app }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{- include "rfork.seedSelector" . | nindent 12 }}
        {{- with .Values.networkPolicy.peersFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- with .Values.networkPolicy.monitoringFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {port: 1223}
{{- end }}
{{- include "rfork.disruptionBudget" (dict "root" . "suffix" "-planner" "budget" $planner.disruptionBudget
  "selector" (printf "matchLabels: {app: %s}" $app)) }}
{{- end }}
