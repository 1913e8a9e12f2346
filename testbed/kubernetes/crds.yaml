# Not the projects' own CRDs: only the fields that the chart uses, written from the API types named below.
# Any other field is refused, so look a new one up there before you add it here.
---
# kubernetes-sigs/lws: api/leaderworkerset/v1/leaderworkerset_types.go
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: leaderworkersets.leaderworkerset.x-k8s.io}
spec:
  group: leaderworkerset.x-k8s.io
  scope: Namespaced
  names: {kind: LeaderWorkerSet, plural: leaderworkersets}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [leaderWorkerTemplate]
              properties:
                replicas: {type: integer, minimum: 0, default: 1}
                startupPolicy: {type: string, enum: [LeaderCreated, LeaderReady]}
                rolloutStrategy:
                  type: object
                  required: [type]
                  properties:
                    type: {type: string, enum: [RollingUpdate]}
                    rollingUpdateConfiguration:
                      type: object
                      properties:
                        maxSurge: {x-kubernetes-int-or-string: true}
                        maxUnavailable: {x-kubernetes-int-or-string: true}
                leaderWorkerTemplate:
                  type: object
                  required: [workerTemplate]
                  properties:
                    size: {type: integer, minimum: 1}
                    restartPolicy: {type: string, enum: [RecreateGroupOnPodRestart, None]}
                    # The tests submit each of these as a PodTemplate too.
                    leaderTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    workerTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# kedacore/keda: apis/keda/v1alpha1/scaledobject_types.go and scaletriggers_types.go
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [scaleTargetRef, triggers]
              properties:
                scaleTargetRef:
                  type: object
                  required: [name]
                  properties: {name: {type: string}, apiVersion: {type: string}, kind: {type: string}}
                minReplicaCount: {type: integer}
                maxReplicaCount: {type: integer}
                pollingInterval: {type: integer}
                cooldownPeriod: {type: integer}
                triggers:
                  type: array
                  items:
                    type: object
                    required: [type, metadata]
                    properties:
                      type: {type: string}
                      name: {type: string}
                      metadata: {type: object, additionalProperties: {type: string}}
                      authenticationRef: {type: object, required: [name], properties: {name: {type: string}}}
---
# prometheus-operator/prometheus-operator: pkg/apis/monitoring/v1/podmonitor_types.go
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector]
              properties:
                selector:
                  type: object
                  properties:
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string}
                          values: {type: array, items: {type: string}}
                podTargetLabels: {type: array, items: {type: string}}
                podMetricsEndpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: {type: string}
                      interval: {type: string}
                      authorization:
                        type: object
                        properties:
                          credentials:
                            type: object
                            required: [key]
                            properties: {name: {type: string}, key: {type: string}}
                      relabelings:
                        type: array
                        items:
                          type: object
                          properties:
                            action: {type: string}
                            regex: {type: string}
                            sourceLabels: {type: array, items: {type: string}}
---
# prometheus-operator/prometheus-operator: pkg/apis/monitoring/v1/prometheusrule_types.go
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                groups:
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, minLength: 1}
                      rules:
                        type: array
                        items:
                          type: object
                          required: [expr]
                          properties:
                            alert: {type: string}
                            expr: {x-kubernetes-int-or-string: true}
                            for: {type: string}
                            labels: {type: object, additionalProperties: {type: string}}
                            annotations: {type: object, additionalProperties: {type: string}}
