# One pod and no disk: heartbeats refill it within seconds.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rfork-valkey
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would give the planners two elections.
  selector:
    matchLabels: {app: rfork-valkey}
  template:
    metadata:
      labels: {app: rfork-valkey}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          command: [valkey-server, --port, "6379", --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: rfork, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: rfork-valkey
spec:
  selector: {app: rfork-valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rfork-valkey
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
