#!/usr/bin/env bash
# Runs a command with the devices of STANDIN_NICS in /sys and /dev. Start it in a mount namespace of its own.
set -euo pipefail

dev=$(mktemp -d -p "$STANDIN_FABRIC")
mount -t tmpfs none "$dev"
mkdir "$dev/shm" "$dev/infiniband"
for name in null zero random urandom; do
    touch "$dev/$name"
    mount --bind "/dev/$name" "$dev/$name"
done
ln -s /proc/self/fd "$dev/fd"

mount -t tmpfs none /sys/class
mkdir -p /sys/class/{infiniband,infiniband_verbs,net,drivers/{efa,mlx5_core}}
index=0
for nic in ${STANDIN_NICS//,/ }; do
    pci=/sys/class/pci/0000:0$index:00.0 driver=mlx5_core
    [[ $nic == rdmap* ]] && driver=efa
    mkdir -p "$pci/infiniband/$nic/ports/1" "/sys/class/infiniband_verbs/uverbs$index"
    echo 0 >"$pci/numa_node"
    ln -s "/sys/class/drivers/$driver" "$pci/driver"
    ln -s "$pci" "$pci/infiniband/$nic/device"
    ln -s "$pci/infiniband/$nic" "/sys/class/infiniband/$nic"
    echo "4: ACTIVE" >"$pci/infiniband/$nic/ports/1/state"
    echo "$nic" >"/sys/class/infiniband_verbs/uverbs$index/ibdev"
    touch "$dev/infiniband/uverbs$index"
    mount --bind /dev/null "$dev/infiniband/uverbs$index"
    index=$((index + 1))
done
mount --rbind "$dev" /dev
exec "$@"
