# Written by render.sh, from charts/rfork/templates/valkey.yaml.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "rfork-valkey"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  podSelector:
    matchLabels: {app: rfork-valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: rfork-planner}
      ports:
        - {port: 6379}
---
apiVersion: v1
kind: Service
metadata:
  name: "rfork-valkey"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  selector: {app: rfork-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
# One pod and no disk: heartbeats refill it within seconds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "rfork-valkey"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would give the planners two elections.
  selector:
    matchLabels: {app: rfork-valkey}
  template:
    metadata:
      labels:
        app: rfork-valkey
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
    spec:
      # Or a Service named `vllm` or `rfork-listen` sets VLLM_PORT or RFORK_LISTEN_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: "valkey/valkey:8"
          imagePullPolicy: IfNotPresent
          command: [valkey-server, --port, "6379", --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: "rfork", key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
