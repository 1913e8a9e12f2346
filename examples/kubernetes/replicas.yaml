apiVersion: apps/v1
kind: Deployment
metadata:
  name: replicas
spec:
  replicas: 2
  progressDeadlineSeconds: 1800
  strategy:
    # An old pod stays until a new one is ready, so there is always one to fork from.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {app: rfork-replica}
  template:
    metadata:
      labels: {app: rfork-replica, rfork-seed: "true"}
    spec:
      # Or a Service named `vllm` or `rfork-listen` sets VLLM_PORT or RFORK_LISTEN_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: vllm
          image: rfork
          command: [vllm, serve, $(MODEL), --load-format, rfork, --tensor-parallel-size, "2", --port, "8000"]
          envFrom:
            - configMapRef: {name: rfork}
          env:
            - name: RFORK_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: api, containerPort: 8000}
            # One for each rank's HTTP port, so that Prometheus finds them.
            - {name: rfork-0, containerPort: 7700}
            - {name: rfork-1, containerPort: 7702}
          resources:
            # Room for the host-memory copy that some models need in order to seed.
            requests: {cpu: "4", memory: 48Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 2}
          # vLLM's own route, not rfork's /readyz: a replica that cannot seed still serves requests.
          startupProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 2
            failureThreshold: 600 # For `wait_timeout`, and a read from storage after it.
          readinessProbe:
            httpGet: {path: /health, port: api}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: api}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [rfork, drain, --timeout, "45"]
          volumeMounts:
            - {name: token, mountPath: /etc/rfork, readOnly: true}
            - {name: reports, mountPath: /var/lib/rfork}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: token
          secret:
            secretName: rfork
            items: [{key: token, path: token}]
        - name: reports # Outlives the container, so a crash's report can still be read.
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: inference
spec:
  selector: {app: rfork-replica}
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inference
spec:
  podSelector:
    matchLabels: {app: rfork-replica}
  policyTypes: [Ingress]
  ingress:
    # The seeds' policy closes these pods, so vLLM's API has to be opened again. Add a `from` to narrow it.
    - ports:
        - {port: 8000}
