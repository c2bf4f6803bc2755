# Starts and stops the test services, for `./build.sh services`.
#
# A service is a file services/NAME/service.sh. It sets DAEMONS, in the order in which they stop,
# and defines `start` and `exports`. It runs in its own state folder, .build/services/NAME.
set -euo pipefail

SERVICES=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
STATE=$(dirname "$SERVICES")/.build/services
source "$SERVICES/daemons.sh"

service_names() {
    local file
    for file in "$SERVICES"/*/service.sh; do
        basename "$(dirname "$file")"
    done
}

daemons_of() (
    source "$SERVICES/$1/service.sh"
    printf '%s\n' "${DAEMONS[@]}"
)

all_daemons() {
    local name
    for name in $(service_names); do daemons_of "$name"; done
}

start_service() (
    [[ -f $SERVICES/$1/service.sh ]] ||
        die "Unknown service '$1'. Choose from: $(service_names | paste -sd ' ')"
    source "$SERVICES/$1/service.sh"
    mkdir -p "$STATE/$1"
    cd "$STATE/$1"
    # Standard output is for `eval`, so it holds only the export lines.
    start >&2
    exports
)

stop_named() {
    local daemon
    if [[ -f $SERVICES/$1/service.sh ]]; then
        for daemon in $(daemons_of "$1"); do stop_daemon "$daemon"; done
    elif grep -qxF -- "$1" <<<"$(all_daemons)"; then
        stop_daemon "$1"
    else
        die "Cannot stop '$1'. Choose from: $( (service_names; all_daemons) | paste -sd ' ')"
    fi
}

action=${1:-}
shift || true
mkdir -p "$STATE"
exec 9>"$STATE/lock"
flock -w 600 9 || die "Another ./build.sh services has run for 10 minutes. End it and try again."
case $action in
    start)
        for name in "${@:-}"; do start_service "$name"; done
        ;;
    stop)
        for name in ${*:-$(service_names)}; do stop_named "$name"; done
        ;;
    status)
        for name in $(all_daemons); do
            if is_running "$name"; then echo "$name"; fi
        done
        ;;
    *) die "Usage: ./build.sh services start NAME... | stop [NAME...] | status" ;;
esac
