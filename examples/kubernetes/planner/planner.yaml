apiVersion: apps/v1
kind: Deployment
metadata:
  name: rfork-planner
spec:
  replicas: 2
  selector:
    matchLabels: {app: rfork-planner}
  template:
    metadata:
      labels: {app: rfork-planner}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: rfork-planner}
      containers:
        - name: planner
          image: rfork
          command: [rfork-planner, --host, $(POD_IP), --port, "1223", --token-file, /etc/rfork/token]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: rfork, key: valkey-password}
            - name: RFORK_PLANNER_STORE
              value: redis://:$(VALKEY_PASSWORD)@rfork-valkey:6379/0
          ports:
            - {name: rfork-planner, containerPort: 1223}
          resources:
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /healthz, port: rfork-planner}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: rfork-planner}
            timeoutSeconds: 5
          volumeMounts:
            - {name: token, mountPath: /etc/rfork, readOnly: true}
      volumes:
        - name: token
          secret:
            secretName: rfork
            items: [{key: token, path: token}]
---
apiVersion: v1
kind: Service
metadata:
  name: rfork-planner
spec:
  selector: {app: rfork-planner}
  ports:
    - {name: http, port: 1223, targetPort: rfork-planner}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rfork-planner
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: rfork-planner}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rfork-planner
spec:
  podSelector:
    matchLabels: {app: rfork-planner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {rfork-seed: "true"}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 1223}
