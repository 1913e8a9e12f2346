# Written by render.sh, from charts/rfork/templates/planner.yaml.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "rfork-planner"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  podSelector:
    matchLabels: {app: rfork-planner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: rfork-seed, operator: Exists}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {port: 1223}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "rfork-planner"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # A pod that never starts must not hold up a node's drain.
  selector:
    matchLabels: {app: rfork-planner}
---
apiVersion: v1
kind: Service
metadata:
  name: "rfork-planner"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  selector: {app: rfork-planner}
  ports:
    - {name: http, port: 1223, targetPort: rfork-planner}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "rfork-planner"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  replicas: 2
  selector:
    matchLabels: {app: rfork-planner}
  template:
    metadata:
      labels:
        app: rfork-planner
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
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app: rfork-planner
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: planner
          image: rfork
          imagePullPolicy: IfNotPresent
          command: [rfork-planner, --host=$(POD_IP), --port=1223, --token-file=/etc/rfork/token]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: "rfork", key: valkey-password}
            - name: RFORK_PLANNER_STORE
              value: redis://:$(VALKEY_PASSWORD)@rfork-valkey:6379/0
          ports:
            - {name: rfork-planner, containerPort: 1223}
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 200m
              memory: 256Mi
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
            failureThreshold: 6
          volumeMounts:
            - {name: token, mountPath: /etc/rfork, readOnly: true}
      volumes:
        - name: token
          projected:
            sources:
              - secret: {name: "rfork", items: [{key: token, path: token}]}
              - secret: {name: "rfork", items: [{key: token.previous, path: token.previous}], optional: true}
