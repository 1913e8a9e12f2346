#!/usr/bin/env bash
# Writes this folder's manifests from the Helm chart, into FOLDER or in place. `make kustomize` runs it.
set -euo pipefail
here=$(dirname "$0")
folder=${1:-$here}

# render TEMPLATE FILE [VALUES]
render() {
    mkdir -p "$(dirname "$folder/$2")"
    echo "# Written by render.sh, from charts/rfork/templates/$1." >"$folder/$2"
    # kustomization.yaml supplies the namespace, the image and the model. A secrets.env may have no cache key.
    helm template rfork "$here/../../charts/rfork" --show-only "templates/$1" \
        --set model=MODEL,image.repository=rfork,replicas.tensorParallel=2,warmSeed.enabled=true \
        --set 'envFrom[0].configMapRef.name=rfork' --set "${3:-planner.enabled=false}" |
        sed -E -e '/^$|^# Source:|^  namespace:|managed-by: Helm/d' \
            -e 's/"MODEL"/$(MODEL)/; s/=MODEL"/=$(MODEL)"/; s/"rfork:.*"/rfork/' \
            -e '/items: \[\{key: cache-key/d' \
            -e 's/"RFORK_CACHE_KEY_FILE".*/RFORK_CACHE_KEY, valueFrom: {secretKeyRef: {name: rfork, key: cache-key, optional: true}}}/' \
            -e 's/^  name: "rfork-replica"/  name: replicas/; s/^  name: "rfork-inference"/  name: inference/' >>"$folder/$2"
}

render replicas.yaml replicas.yaml
render seeds.yaml seeds.yaml
render warm-seed.yaml warm-seed/warm-seed.yaml
render planner.yaml planner/planner.yaml planner.enabled=true
render valkey.yaml planner/valkey.yaml planner.enabled=true
