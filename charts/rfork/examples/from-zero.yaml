# No GPU is held while nobody asks. Needs KEDA and the Prometheus Operator.
warmSeed:
  enabled: true
monitoring:
  enabled: true
autoscaling:
  enabled: true
  minReplicas: 0
  prometheusUrl: http://prometheus-operated.monitoring:9090
  # Whatever counts requests for this model before they reach a pod. Here, ingress-nginx.
  wakeQuery: sum(rate(nginx_ingress_controller_requests{ingress="qwen"}[2m]))
