# See docs/deploying.md. Write secrets.env first, then: kubectl apply -k examples/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rfork

resources:
  - namespace.yaml
  - replicas.yaml
  - seeds.yaml

# Both are optional: replicas find each other through the headless Service alone.
components:
  - planner
  - warm-seed

images:
  - name: rfork # Built from the Dockerfile here.
    newName: registry.example.com/rfork
    newTag: 0.1.0

secretGenerator:
  - name: rfork
    envs: [secrets.env]

# Variables, not --model-loader-extra-config: `rfork drain` and the other commands then read them too.
configMapGenerator:
  - name: rfork
    literals:
      - MODEL=Qwen/Qwen3-8B
      - RFORK_SEEDS=dns://rfork-seeds:7700
      - RFORK_LISTEN_PORT=7700
      - RFORK_TOKEN_FILE=/etc/rfork/token
      - RFORK_REPORT_DIR=/var/lib/rfork/reports
      # NIXL takes any free port otherwise, and no NetworkPolicy could name it.
      - UCX_TCP_PORT_RANGE=17001-17256
