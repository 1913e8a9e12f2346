#!/usr/bin/env bash
# Dry-runs these manifests against a throw-away API server on loopback. It touches no cluster of yours.
# Needs etcd, kube-apiserver, kubectl, openssl and python3 on PATH.
set -euo pipefail

for program in etcd kube-apiserver kubectl openssl python3; do
    command -v "$program" > /dev/null || { echo "$0: $program is not on PATH" >&2; exit 2; }
done

work=$(mktemp -d)
servers=()
finish() {
    # They hold nothing worth a graceful stop, which takes the API server up to a minute.
    if ((${#servers[@]})); then kill -KILL "${servers[@]}" 2> /dev/null || true; fi
    wait 2> /dev/null
    rm -rf "$work"
}
trap finish EXIT

read -r client_port peer_port api_port < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]))')
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" > "$work/tokens.csv"
openssl genrsa -out "$work/accounts.key" 2048 2> /dev/null

etcd --data-dir "$work/etcd" --unsafe-no-fsync \
    --listen-client-urls "http://127.0.0.1:$client_port" --advertise-client-urls "http://127.0.0.1:$client_port" \
    --listen-peer-urls "http://127.0.0.1:$peer_port" --initial-advertise-peer-urls "http://127.0.0.1:$peer_port" \
    --initial-cluster "default=http://127.0.0.1:$peer_port" > "$work/etcd.log" 2>&1 &
servers+=($!)
kube-apiserver --etcd-servers "http://127.0.0.1:$client_port" --cert-dir "$work/certs" \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$api_port" \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 \
    --token-auth-file "$work/tokens.csv" --authorization-mode RBAC --service-account-issuer validate \
    --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
    > "$work/apiserver.log" 2>&1 &
servers+=($!)

kube() {
    kubectl --kubeconfig /dev/null --cache-dir "$work/cache" --server "https://127.0.0.1:$api_port" \
        --certificate-authority "$work/certs/apiserver.crt" --token "$token" --request-timeout 60s "$@"
}

deadline=$((SECONDS + 120))
until kube get --raw /readyz > /dev/null 2>&1; do
    if ((SECONDS > deadline)) || ! kill -0 "${servers[@]}" 2> /dev/null; then
        tail -n 20 "$work/etcd.log" "$work/apiserver.log" >&2
        echo "$0: the API server did not start" >&2
        exit 1
    fi
    sleep 0.5
done
kube version

cp -R "$(dirname "$0")" "$work/manifests"
printf 'token=dry-run\nvalkey-password=dry-run\n' > "$work/manifests/secrets.env"
# A dry run creates no namespace for the objects that follow it.
kube apply -f "$work/manifests/namespace.yaml"
dry_run() { kube apply --dry-run=server --validate=strict --warnings-as-errors -k "$work/manifests"; }

echo "With the planner and the warm seed:"
dry_run
echo "Replicas alone:"
sed '/^components:/,/^$/d' "$(dirname "$0")/kustomization.yaml" > "$work/manifests/kustomization.yaml"
dry_run
