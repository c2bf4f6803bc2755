# Builds pydoop's HDFS module for the `python` on PATH and installs it, for `./build.sh pydoop`.
# The wheel stays in .build/pydoop, to be installed on other hosts with the same Python and system.
set -euo pipefail

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)
WORK=$(dirname "$(dirname "$HERE")")/.build/pydoop
SHA256=c7eb2ad8c36d2a75dc1c6cee701928334614f2e862a70798b0cb278e3102f77d
# The patch is in the version, so that a change to it brings a new build.
read -r PATCH_SUM _ < <(cksum "$HERE/fixes.patch")
VERSION=2.0.0+tfos.$PATCH_SUM

die() {
    printf 'build.sh pydoop: %s\n' "$*" >&2
    exit 1
}

is_installed() {
    python -c "import importlib.metadata as m; assert m.version('pydoop') == '$VERSION'" 2>/dev/null
}

need_tools() {
    local tool headers
    local fix="(Debian, Ubuntu: apt-get install g++ patch openjdk-17-jdk-headless python3-dev)"
    for tool in g++ patch "${JAVA_HOME:+$JAVA_HOME/bin/}javac"; do
        command -v "$tool" >/dev/null || die "$tool is missing. Install it $fix."
    done
    headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [[ -f $headers/Python.h ]] || die "Python's headers are missing. Install them $fix."
}

pip_in() {
    "$1" -m pip -q --disable-pip-version-check "${@:2}" || die "pip failed, for the reason above."
}

fetch_source() {
    # pip runs setup.py even to download, and that needs things which Python and setuptools dropped.
    python -m venv tools
    pip_in tools/bin/python install 'setuptools==69.5.1' 'wheel==0.43.0'
    echo 'import configparser as c; c.SafeConfigParser = c.ConfigParser' \
        >"$(echo tools/lib/python3*/site-packages)/old_names.pth"
    echo "pydoop==2.0.0 --hash=sha256:$SHA256" >source.txt
    pip_in tools/bin/python download --no-deps --no-binary pydoop --no-build-isolation -r source.txt
    tar -xf pydoop-2.0.0.tar.gz
}

build_wheel() {
    patch -s -p1 -d pydoop-2.0.0 <"$HERE/fixes.patch"
    echo "$VERSION" >pydoop-2.0.0/VERSION
    # The C is older than the rules that new compilers enforce, and only passes calls to Java.
    CFLAGS="-O1 -g0 -w -fpermissive ${CFLAGS:-}" \
        pip_in tools/bin/python wheel --no-deps --no-build-isolation ./pydoop-2.0.0
}

if is_installed; then exit; fi
need_tools
echo "Building pydoop." >&2
rm -rf "$WORK"
mkdir -p "$WORK"
cd "$WORK"
fetch_source
build_wheel
pip_in python install --no-deps --force-reinstall pydoop-*.whl
rm -rf tools source.txt pydoop-2.0.0 pydoop-2.0.0.tar.gz
echo "Installed $WORK/$(echo pydoop-*.whl)" >&2
