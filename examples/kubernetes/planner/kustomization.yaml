apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - planner.yaml
  - valkey.yaml

# RFORK_SEEDS stays, so that replicas still fork while the planner is down.
configMapGenerator:
  - name: rfork
    behavior: merge
    literals:
      - RFORK_PLANNER=rfork-planner:1223
