#!/usr/bin/env bash
# A warm cluster on this host: a planner, and two seeds of which only the first reads storage.
#
#     examples/warm_cluster.sh MODEL [COMMAND...]
#
# It runs COMMAND, such as `vllm serve MODEL --load-format rfork`, beside them, and then stops them.
set -euo pipefail
model=${1:?usage: $0 MODEL [COMMAND...]}
port=${PLANNER_PORT:-1223}
export RFORK_PLANNER=127.0.0.1:$port
trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT

# until_shown COUNT PATTERN: waits until `rfork status` has that many such lines, while the last job lives.
until_shown() {
    local deadline=$((SECONDS + 1800))
    until (($(rfork status 2> /dev/null | grep -c "$2") >= $1)); do
        kill -0 $! 2> /dev/null && ((SECONDS < deadline)) || exit 1
        sleep 0.5
    done
}

rfork-planner --port "$port" &
for count in 1 2; do
    rfork-seed "$model" &
    until_shown "$count" ' seeding '
done
rfork status
"${@:2}"
