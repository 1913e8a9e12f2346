# See docs/reference/kubernetes.md. Write secrets.env first, then: kubectl apply -k examples/kubernetes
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
    newTag: 0.2.0

secretGenerator:
  - name: rfork
    envs: [secrets.env]

# For replicas and the warm seed. Add settings here, as RFORK_ variables: `rfork drain` then reads them too.
configMapGenerator:
  - name: rfork
    literals:
      - MODEL=Qwen/Qwen3-8B
