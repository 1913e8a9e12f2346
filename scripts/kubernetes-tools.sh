#!/usr/bin/env bash
# Puts what the Helm chart's tests run into .venv/kubernetes/bin: helm, helm3, kubectl, kube-apiserver, etcd
# and actionlint from conda-forge, and promtool from this system's Debian or Ubuntu release. It needs no root, and starts nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.venv/kubernetes

mkdir -p .venv
exec 9>.venv/.kubernetes-lock
flock 9
key=$(sha256sum scripts/kubernetes-tools.sh requirements/kubernetes.txt)
[[ -f $prefix/stamp && $(<"$prefix/stamp") == "$key" ]] && exit 0

if ! conda=$(command -v micromamba || command -v mamba || command -v conda) || ! command -v apt-get >/dev/null; then
    echo "The Helm chart's tests need apt-get, and micromamba, mamba or conda. They are skipped without." >&2
    # In CI, a skip would hide a broken chart.
    [[ -z ${CI:-} ]]
    exit
fi

echo "setup: kubernetes"
rm -rf "$prefix"
create() { "$conda" create --quiet --yes --override-channels --channel conda-forge --prefix "$@"; }
create "$prefix" --file requirements/kubernetes.txt
create "$prefix/helm3" kubernetes-helm=3.19.0
ln -s ../helm3/bin/helm "$prefix/bin/helm3"

# conda-forge has no promtool. It is unpacked, not installed: before Debian 13 its package starts a server.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir partial
apt=(apt-get -qq -o "Dir::State::Lists=$scratch" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
# One unreachable source fails the update, though the others may have all that is needed.
"${apt[@]}" update || true
"${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
dpkg-deb --fsys-tarfile ./*.deb | tar -x -C "$prefix/bin" --strip-components 3 ./usr/bin/promtool

echo "$key" >"$prefix/stamp"
