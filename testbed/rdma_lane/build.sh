#!/usr/bin/env bash
# build.sh DIRECTORY: builds the stand-in libibverbs.so.1 there.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
source=$(cd "$(dirname "$0")" && pwd)/verbs.c
mkdir -p "$1"
cd "$1"

# The headers are only unpacked: installing them would bring ibverbs-providers, beside which NIXL can crash at exit.
if [[ ! -d headers ]]; then
    apt-get -qq download libibverbs-dev || { apt-get -qq update && apt-get -qq download libibverbs-dev; }
    dpkg -x libibverbs-dev_*.deb headers
fi
# Each symbol gets the version that the real library gives it.
nm -D --defined-only "$(ldconfig -p | awk '/libibverbs.so.1 / && !seen++ {print $NF}')" |
    awk -F'[ @]+' '/@@IBVERBS_1/ {names[$4] = names[$4] $3 "; "}
        END {for (version in names) print version " { global: " names[version] "};"}' >versions
gcc -w -O1 -shared -fPIC -Iheaders/usr/include -Wl,-soname,libibverbs.so.1 -Wl,--version-script=versions \
    -o libibverbs.so.1 "$source"
