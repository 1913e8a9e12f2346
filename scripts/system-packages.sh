#!/usr/bin/env bash
# Installs the Debian packages that the demo and the tests need, or says how to.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

# Look for files, not packages: Debian 13 renamed some (libcurl4t64), and apt follows the old name.
libraries=$(ldconfig -p)
missing=()
[[ $libraries == *libibverbs.so.1* ]] || missing+=(libibverbs1)
[[ $libraries == *libnuma.so.1* ]] || missing+=(libnuma1)
[[ $libraries == *libcurl.so.4* ]] || missing+=(libcurl4)
command -v redis-server >/dev/null || missing+=(redis-server)
command -v curl >/dev/null || missing+=(curl)
command -v openssl >/dev/null || missing+=(openssl)
command -v tc >/dev/null || missing+=(iproute2)
command -v g++ >/dev/null || missing+=(g++)
python3 -c "import pathlib, sys, sysconfig; sys.exit(not pathlib.Path(sysconfig.get_path('include'), 'Python.h').exists())" || missing+=(python3-dev)
[[ -x .venv/bin/pip ]] || python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
((${#missing[@]})) || exit 0

# The recommended ibverbs-providers can make NIXL crash at exit.
install=(apt-get install -y --no-install-recommends "${missing[@]}")
as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo -n "${as_root[@]}")

if ! "${as_root[@]}" apt-get --version >/dev/null 2>&1; then
    echo "Missing system packages: ${missing[*]}. On Debian or Ubuntu, run this and try again:" >&2
    echo "    sudo apt-get update && sudo ${install[*]}" >&2
    exit 1
fi
# One unreachable source fails the update, though the others may have all that is needed.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" "${install[@]}"
