#!/usr/bin/env bash
# build.sh DIRECTORY PYTHON: builds the stand-in libibverbs.so.1 there, and unpacks the newer Mooncake.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
source=$(cd "$(dirname "$0")" && pwd)/verbs.c
python=$2
mkdir -p "$1"
cd "$1"
exec 9>lock && flock 9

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
    -o built "$source"
mv built libibverbs.so.1 # At once, since another test may be loading it.

# Mooncake 0.3.14, which vLLM's image has, comes only as CUDA wheels. Here each call to CUDA or mlx5 fails.
wheel=mooncake-0.3.14
[[ -d $wheel ]] || "$python" -m pip install -q --no-deps --target "$wheel" mooncake-transfer-engine-cuda13==0.3.14
nm -D --undefined-only "$wheel"/mooncake/{engine,libasio}*.so | awk '{print $2}' | sort -u >undefined
# stub LIBRARY PATTERN
stub() {
    grep -E "$2" undefined | sort -u -t@ -k1,1 |
        awk -F@ '{print "long " $1 "(void) { return " ($1 ~ /^cudaGetError/ ? "(long)\"no device\"" : 100) "; }"}' >stub.c
    grep -E "$2" undefined | awk -F@ '$2 {names[$2] = names[$2] $1 "; "}
        END {for (version in names) {print version " { global: " names[version] "};"; any = 1}
             if (!any) print "{ global: *; };"}' >versions
    gcc -w -shared -fPIC -Wl,-soname,"$1" -Wl,--version-script=versions -o "$wheel/$1" stub.c
}
stub libcuda.so.1 '^cu[A-Z]'
stub libcudart.so.13 '^(__)?cuda[A-Z]'
stub libmlx5.so.1 '^mlx5dv_'
