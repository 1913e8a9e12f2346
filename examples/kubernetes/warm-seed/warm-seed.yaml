# Holds the checkpoint in host memory, on no GPU, so that even the first replica reads no storage.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rfork-warm-seed
spec:
  replicas: 1
  progressDeadlineSeconds: 1800
  strategy:
    # The new pod fills itself from the old one.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: rfork-warm-seed}
  template:
    metadata:
      labels: {app: rfork-warm-seed, rfork-seed: "true"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: seed
          image: rfork
          # It drains on SIGTERM, so it needs no preStop hook.
          command: [rfork-seed, $(MODEL), --max-memory, 20GiB, --drain-timeout, "45"]
          envFrom:
            - configMapRef: {name: rfork}
          env:
            - name: RFORK_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: HF_HOME, value: /var/lib/rfork/hub}
          ports:
            - {name: rfork-0, containerPort: 7700}
          resources:
            requests: {cpu: "2", memory: 24Gi}
            limits: {memory: 24Gi}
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
          volumeMounts:
            - {name: token, mountPath: /etc/rfork, readOnly: true}
            - {name: scratch, mountPath: /var/lib/rfork}
      volumes:
        - name: token
          secret:
            secretName: rfork
            items: [{key: token, path: token}]
        - name: scratch
          emptyDir: {}
