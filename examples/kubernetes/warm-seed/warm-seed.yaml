# Written by render.sh, from charts/rfork/templates/warm-seed.yaml.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "rfork-warm-seed"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # A pod that never starts must not hold up a node's drain.
  selector:
    matchLabels: {app: rfork-warm-seed}
---
# Holds the model in host memory, on no GPU, so that even the first replica reads no storage.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "rfork-warm-seed"
  labels:
    app.kubernetes.io/name: rfork
    app.kubernetes.io/instance: "rfork"
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  strategy:
    # The new pod fills itself from the old one.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: rfork-warm-seed}
  template:
    metadata:
      labels:
        app: rfork-warm-seed
        app.kubernetes.io/instance: rfork
        app.kubernetes.io/name: rfork
        rfork-seed: "true"
    spec:
      # Or a Service named `vllm` or `rfork-listen` sets VLLM_PORT or RFORK_LISTEN_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app: rfork-warm-seed
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      terminationGracePeriodSeconds: 60
      containers:
        - name: seed
          image: rfork
          imagePullPolicy: IfNotPresent
          command:
            - rfork-seed
            - $(MODEL)
            - --drain-timeout=45 # On SIGTERM, so it needs no preStop hook.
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
          envFrom:
            - configMapRef:
                name: rfork
          resources:
            requests:
              cpu: "2"
            limits:
              memory: 24Gi
          volumeMounts:
            - {name: rfork-secrets, mountPath: /etc/rfork, readOnly: true}
            - {name: rfork-home, mountPath: /var/lib/rfork}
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
      volumes:
        - name: rfork-secrets
          projected:
            sources:
              - secret: {name: "rfork", items: [{key: token, path: token}]}
              - secret: {name: "rfork", items: [{key: token.previous, path: token.previous}], optional: true}
        - name: rfork-home # Downloads, compile caches and reports. It outlives a crashed container.
          emptyDir: {}
