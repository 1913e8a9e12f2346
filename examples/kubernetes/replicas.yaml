# Written by render.sh, from charts/rfork/templates/replicas.yaml.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inference
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [rfork-replica, rfork-worker]}
  policyTypes: [Ingress]
  ingress:
    # The seeds' policy closes these pods, so vLLM's API has to be opened again.
    - ports:
        - {port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replicas
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # A pod that never starts must not hold up a node's drain.
  selector:
    matchExpressions:
      - {key: app, operator: In, values: [rfork-replica, rfork-worker]}
---
apiVersion: v1
kind: Service
metadata:
  name: inference
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  type: ClusterIP
  selector: {app: rfork-replica}
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: replicas
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  replicas: 2
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  selector:
    matchLabels: {app: rfork-replica}
  template:
    metadata:
      labels:
        app: rfork-replica
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
        rfork-seed: "true"
    spec:
      # Or a Service named `vllm` or `rfork-listen` sets VLLM_PORT or RFORK_LISTEN_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: vllm
          image: rfork
          imagePullPolicy: IfNotPresent
          command:
            - vllm
            - serve
            - $(MODEL)
            - "--served-model-name=$(MODEL)"
            - --load-format=rfork
            - --tensor-parallel-size=2
            - --pipeline-parallel-size=1
            - --data-parallel-size=1
            - --shutdown-timeout=30
            - --port=8000
          env:
            - {name: "HOME", value: "/var/lib/rfork"}
            - {name: "MC_MAX_RPC_PORT", value: "15047"}
            - {name: "MC_MIN_RPC_PORT", value: "15000"}
            - {name: RFORK_CACHE_KEY, valueFrom: {secretKeyRef: {name: rfork, key: cache-key, optional: true}}}
            - name: "RFORK_HOST"
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - {name: "RFORK_LISTEN_PORT", value: "7700"}
            - {name: "RFORK_REPORT_DIR", value: "/var/lib/rfork/reports"}
            - {name: "RFORK_SEEDS", value: "dns://rfork-seeds:7700"}
            - {name: "RFORK_TOKEN_FILE", value: "/etc/rfork/token"}
            - {name: "UCX_TCP_PORT_RANGE", value: "17001-17256"}
            - {name: "VLLM_ENGINE_READY_TIMEOUT_S", value: "86400"}
            - name: "VLLM_HOST_IP"
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          envFrom:
            - configMapRef:
                name: rfork
          resources:
            requests:
              cpu: "4"
            limits:
              memory: 48Gi
              nvidia.com/gpu: 2
          volumeMounts:
            - {name: rfork-secrets, mountPath: /etc/rfork, readOnly: true}
            - {name: rfork-home, mountPath: /var/lib/rfork}
            - mountPath: /dev/shm
              name: shared-memory
          ports:
            - {name: api, containerPort: 8000}
            # One for each rank's HTTP port, so that Prometheus finds them.
            - {name: rfork-0, containerPort: 7700}
            - {name: rfork-1, containerPort: 7702}
          # vLLM's own route, not rfork's /readyz: a replica that cannot seed still serves requests.
          startupProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: api}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [rfork, drain, --timeout=45]
      volumes:
        - name: rfork-secrets
          projected:
            sources:
              - secret: {name: "rfork", items: [{key: token, path: token}]}
              - secret: {name: "rfork", items: [{key: token.previous, path: token.previous}], optional: true}
        - name: rfork-home # Downloads, compile caches and reports. It outlives a crashed container.
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: "8Gi"}
