apiVersion: v1
kind: Namespace
metadata:
  name: rfork
---
apiVersion: v1
data:
  MODEL: Qwen/Qwen3-8B
  RFORK_PLANNER: rfork-planner:1223
kind: ConfigMap
metadata:
  name: rfork-g7ht6kh2h9
  namespace: rfork
---
apiVersion: v1
data:
  token: YQ==
  valkey-password: Yg==
kind: Secret
metadata:
  name: rfork-2h799c777k
  namespace: rfork
type: Opaque
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: inference
  namespace: rfork
spec:
  ports:
  - name: api
    port: 8000
    targetPort: api
  selector:
    app: rfork-replica
  type: ClusterIP
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-planner
  namespace: rfork
spec:
  ports:
  - name: http
    port: 1223
    targetPort: rfork-planner
  selector:
    app: rfork-planner
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-seeds
  namespace: rfork
spec:
  clusterIP: None
  ports:
  - name: rfork
    port: 7700
  publishNotReadyAddresses: true
  selector:
    rfork-seed: 'true'
---
apiVersion: v1
kind: Service
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-valkey
  namespace: rfork
spec:
  ports:
  - name: valkey
    port: 6379
    targetPort: valkey
  selector:
    app: rfork-valkey
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: replicas
  namespace: rfork
spec:
  progressDeadlineSeconds: 2400
  replicas: 2
  selector:
    matchLabels:
      app: rfork-replica
  strategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app: rfork-replica
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
        rfork-seed: 'true'
    spec:
      automountServiceAccountToken: false
      containers:
      - command:
        - vllm
        - serve
        - $(MODEL)
        - --load-format=rfork
        - --tensor-parallel-size=2
        - --pipeline-parallel-size=1
        - --data-parallel-size=1
        - --shutdown-timeout=30
        - --port=8000
        env:
        - name: HOME
          value: /var/lib/rfork
        - name: RFORK_CACHE_KEY
          valueFrom:
            secretKeyRef:
              key: cache-key
              name: rfork-2h799c777k
              optional: true
        - name: RFORK_HOST
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: RFORK_LISTEN_PORT
          value: '7700'
        - name: RFORK_REPORT_DIR
          value: /var/lib/rfork/reports
        - name: RFORK_SEEDS
          value: dns://rfork-seeds:7700
        - name: RFORK_TOKEN_FILE
          value: /etc/rfork/token
        - name: UCX_TCP_PORT_RANGE
          value: 17001-17256
        - name: VLLM_ENGINE_READY_TIMEOUT_S
          value: '86400'
        - name: VLLM_HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        envFrom:
        - configMapRef:
            name: rfork-g7ht6kh2h9
        image: registry.example.com/rfork:0.1.0
        imagePullPolicy: IfNotPresent
        lifecycle:
          preStop:
            exec:
              command:
              - rfork
              - drain
              - --timeout=45
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /health
            port: api
          timeoutSeconds: 5
        name: vllm
        ports:
        - containerPort: 8000
          name: api
        - containerPort: 7700
          name: rfork-0
        - containerPort: 7702
          name: rfork-1
        readinessProbe:
          httpGet:
            path: /health
            port: api
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits:
            memory: 48Gi
            nvidia.com/gpu: 2
          requests:
            cpu: '4'
        startupProbe:
          failureThreshold: 1800
          httpGet:
            path: /health
            port: api
          periodSeconds: 1
        volumeMounts:
        - mountPath: /etc/rfork
          name: rfork-secrets
          readOnly: true
        - mountPath: /var/lib/rfork
          name: rfork-home
        - mountPath: /dev/shm
          name: shared-memory
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      volumes:
      - name: rfork-secrets
        secret:
          items:
          - key: token
            path: token
          secretName: rfork-2h799c777k
      - emptyDir: {}
        name: rfork-home
      - emptyDir:
          medium: Memory
          sizeLimit: 8Gi
        name: shared-memory
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-planner
  namespace: rfork
spec:
  replicas: 2
  selector:
    matchLabels:
      app: rfork-planner
  template:
    metadata:
      labels:
        app: rfork-planner
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
    spec:
      automountServiceAccountToken: false
      containers:
      - command:
        - rfork-planner
        - --host=$(POD_IP)
        - --port=1223
        - --token-file=/etc/rfork/token
        env:
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: VALKEY_PASSWORD
          valueFrom:
            secretKeyRef:
              key: valkey-password
              name: rfork-2h799c777k
        - name: RFORK_PLANNER_STORE
          value: redis://:$(VALKEY_PASSWORD)@rfork-valkey:6379/0
        image: registry.example.com/rfork:0.1.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /healthz
            port: rfork-planner
          timeoutSeconds: 5
        name: planner
        ports:
        - containerPort: 1223
          name: rfork-planner
        readinessProbe:
          httpGet:
            path: /healthz
            port: rfork-planner
          periodSeconds: 2
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 200m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - mountPath: /etc/rfork
          name: token
          readOnly: true
      enableServiceLinks: false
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
      volumes:
      - name: token
        secret:
          items:
          - key: token
            path: token
          secretName: rfork-2h799c777k
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-valkey
  namespace: rfork
spec:
  replicas: 1
  selector:
    matchLabels:
      app: rfork-valkey
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        app: rfork-valkey
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
    spec:
      automountServiceAccountToken: false
      containers:
      - command:
        - valkey-server
        - --port
        - '6379'
        - --save
        - ''
        - --requirepass
        - $(VALKEY_PASSWORD)
        env:
        - name: VALKEY_PASSWORD
          valueFrom:
            secretKeyRef:
              key: valkey-password
              name: rfork-2h799c777k
        image: valkey/valkey:8
        imagePullPolicy: IfNotPresent
        name: valkey
        ports:
        - containerPort: 6379
          name: valkey
        readinessProbe:
          periodSeconds: 2
          tcpSocket:
            port: valkey
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 100m
            memory: 128Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-warm-seed
  namespace: rfork
spec:
  progressDeadlineSeconds: 2400
  replicas: 1
  selector:
    matchLabels:
      app: rfork-warm-seed
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app: rfork-warm-seed
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
        rfork-seed: 'true'
    spec:
      automountServiceAccountToken: false
      containers:
      - command:
        - rfork-seed
        - $(MODEL)
        - --drain-timeout=45
        env:
        - name: HOME
          value: /var/lib/rfork
        - name: RFORK_CACHE_KEY
          valueFrom:
            secretKeyRef:
              key: cache-key
              name: rfork-2h799c777k
              optional: true
        - name: RFORK_HOST
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: RFORK_LISTEN_PORT
          value: '7700'
        - name: RFORK_REPORT_DIR
          value: /var/lib/rfork/reports
        - name: RFORK_SEEDS
          value: dns://rfork-seeds:7700
        - name: RFORK_TOKEN_FILE
          value: /etc/rfork/token
        - name: UCX_TCP_PORT_RANGE
          value: 17001-17256
        envFrom:
        - configMapRef:
            name: rfork-g7ht6kh2h9
        image: registry.example.com/rfork:0.1.0
        imagePullPolicy: IfNotPresent
        livenessProbe:
          failureThreshold: 6
          httpGet:
            path: /healthz
            port: rfork-0
          timeoutSeconds: 5
        name: seed
        ports:
        - containerPort: 7700
          name: rfork-0
        readinessProbe:
          httpGet:
            path: /readyz
            port: rfork-0
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits:
            memory: 24Gi
          requests:
            cpu: '2'
        startupProbe:
          failureThreshold: 150
          httpGet:
            path: /healthz
            port: rfork-0
          periodSeconds: 2
        volumeMounts:
        - mountPath: /etc/rfork
          name: rfork-secrets
          readOnly: true
        - mountPath: /var/lib/rfork
          name: rfork-home
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app: rfork-warm-seed
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      volumes:
      - name: rfork-secrets
        secret:
          items:
          - key: token
            path: token
          secretName: rfork-2h799c777k
      - emptyDir: {}
        name: rfork-home
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: replicas
  namespace: rfork
spec:
  maxUnavailable: 1
  selector:
    matchExpressions:
    - key: app
      operator: In
      values:
      - rfork-replica
      - rfork-worker
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-planner
  namespace: rfork
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: rfork-planner
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-warm-seed
  namespace: rfork
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: rfork-warm-seed
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: inference
  namespace: rfork
spec:
  ingress:
  - ports:
    - port: 8000
  podSelector:
    matchExpressions:
    - key: app
      operator: In
      values:
      - rfork-replica
      - rfork-worker
  policyTypes:
  - Ingress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-planner
  namespace: rfork
spec:
  ingress:
  - from:
    - podSelector:
        matchExpressions:
        - key: rfork-seed
          operator: Exists
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - port: 1223
  podSelector:
    matchLabels:
      app: rfork-planner
  policyTypes:
  - Ingress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-seeds
  namespace: rfork
spec:
  ingress:
  - from:
    - podSelector:
        matchExpressions:
        - key: rfork-seed
          operator: Exists
    ports:
    - endPort: 7999
      port: 7700
    - endPort: 17000
      port: 15000
    - endPort: 17256
      port: 17001
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
    ports:
    - endPort: 7999
      port: 7700
  podSelector:
    matchExpressions:
    - key: rfork-seed
      operator: Exists
  policyTypes:
  - Ingress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels:
    app.kubernetes.io/instance: rfork
    app.kubernetes.io/name: rfork
  name: rfork-valkey
  namespace: rfork
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app: rfork-planner
    ports:
    - port: 6379
  podSelector:
    matchLabels:
      app: rfork-valkey
  policyTypes:
  - Ingress
