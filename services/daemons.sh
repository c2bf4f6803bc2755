# What every service needs: daemons with recorded pids, free ports and jars.

die() {
    printf 'build.sh services: %s\n' "$*" >&2
    exit 1
}

# start_daemon NAME COMMAND...: does nothing if that daemon is running.
start_daemon() {
    local name=$1
    if is_running "$name"; then return; fi
    (
        # An inherited descriptor would hold a caller's lock or pipe for the daemon's whole life.
        for descriptor in "/proc/$BASHPID/fd"/*; do
            descriptor=${descriptor##*/}
            if ((descriptor > 2)); then exec {descriptor}>&-; fi
        done
        exec setsid "${@:2}"
    ) </dev/null >>"$STATE/$name.log" 2>&1 &
    echo $! >"$STATE/$name.pid"
    identity $! >"$STATE/$name.identity" || true
}

# Pids are reused. With the boot and the start time, one names a single process of this checkout.
identity() {
    local stat fields
    stat=$(cat "/proc/$1/stat" 2>/dev/null) || return
    read -ra fields <<<"${stat##*) }"
    [[ ${fields[0]} != Z ]] && echo "$1 ${fields[19]} $(</proc/sys/kernel/random/boot_id) $STATE"
}

is_running() {
    local now
    [[ -s $STATE/$1.pid && -s $STATE/$1.identity ]] && now=$(identity "$(<"$STATE/$1.pid")") &&
        [[ $now == "$(<"$STATE/$1.identity")" ]]
}

stop_daemon() {
    local signal tries most=100
    # A NodeManager ends its containers at once, and then lingers.
    [[ $1 != *nodemanager* ]] || most=20
    for signal in TERM KILL; do
        is_running "$1" || break
        kill "-$signal" "$(<"$STATE/$1.pid")" 2>/dev/null || true
        # A frozen daemon acts on TERM only once it runs again.
        kill -CONT "$(<"$STATE/$1.pid")" 2>/dev/null || true
        for ((tries = 0; tries < most; tries++)); do
            is_running "$1" || break
            sleep 0.1
        done
        most=100
    done
    if is_running "$1"; then die "The $1 (pid $(<"$STATE/$1.pid")) survived SIGKILL."; fi
    rm -f "$STATE/$1.pid" "$STATE/$1.identity"
}

# wait_until SECONDS COMMAND...: ends early, with the log, if one of the service's DAEMONS dies.
wait_until() {
    local deadline=$((SECONDS + $1)) daemon output
    until output=$("${@:2}" 2>&1); do
        for daemon in "${DAEMONS[@]}"; do
            is_running "$daemon" && continue
            tail -n 30 "$STATE/$daemon.log" >&2
            die "The $daemon stopped; see $STATE/$daemon.log. To start afresh, with new ports" \
                "and no data, run ./build.sh services stop and remove $PWD."
        done
        ((SECONDS < deadline)) ||
            die "Not ready after $1 s: ${output##*$'\n'} The logs are in $STATE."
        sleep 0.3
    done
}

# keep_ports VARIABLE...: sets each to a port that was free at the service's first start.
keep_ports() {
    [[ -s ports ]] || python "$SERVICES/free_ports.py" "$@" >ports
    source ./ports
}

# fetch_jars POM: puts the POM's dependencies in ./jars.
fetch_jars() {
    if cmp -s "$1" jars/pom.xml; then return; fi
    install_from_debian mvn maven
    echo "Fetching jars with Maven."
    rm -rf jars
    mkdir jars
    cp "$1" pom.xml
    mvn -B -q org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies \
        -DoutputDirectory=jars || die "Maven could not fetch the jars, for the reason above."
    mv pom.xml jars/pom.xml
}

# install_from_debian PROGRAM PACKAGE
install_from_debian() {
    if command -v "$1" >/dev/null; then return; fi
    ((EUID == 0)) && command -v apt-get >/dev/null ||
        die "$1 is missing. Install it (Debian, Ubuntu: apt-get install $2)."
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "$2"
}

# install_from_conda FOLDER PACKAGE
install_from_conda() {
    command -v micromamba >/dev/null ||
        die "$2 comes from conda-forge, and micromamba, which installs it, is missing." \
            "Install micromamba, or put the program under $PWD/$1."
    echo "Installing $2 from conda-forge."
    rm -rf "$1"
    micromamba create -qy -p "$PWD/$1" --override-channels -c conda-forge "$2" ||
        die "micromamba could not install $2, for the reason above."
}
