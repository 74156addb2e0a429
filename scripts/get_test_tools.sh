#!/bin/sh
# Get the programs that the tests drive. Run from the repository root, after `make install`.
# Uses the system's program, else Debian's (as root), else conda-forge's or Playwright's.
# If one is unavailable, its tests skip. With CI set, this script fails instead.
set -u

HLS_JS_VERSION=1.7.5
NODE_VERSION=26

bin=$PWD/.venv/bin tools=$PWD/.venv/tools missing='' apt_updated=''
PATH=$bin:$PATH

has_command() { command -v "$1" >/dev/null 2>&1; }

install_from_apt() {
    [ "$(id -u)" = 0 ] && has_command apt-get || return
    [ "$apt_updated" ] || apt-get -qq update
    apt_updated=yes
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

# install_from_conda PACKAGE[=VERSION] PROGRAM...
install_from_conda() {
    has_command micromamba || return
    prefix=$tools/${1%=*}
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$1" || return
    shift
    for program; do ln -sf "$prefix/bin/$program" "$bin/"; done
    hash -r
}

install_from_npm() { npm "$@" --ignore-scripts --no-audit --no-fund; }

has_full_ffmpeg() {
    ffmpeg -protocols 2>/dev/null | grep -qw srt && ffmpeg -encoders 2>/dev/null | grep -qw libx264
}

get_ffmpeg() { has_full_ffmpeg || { install_from_apt ffmpeg && has_full_ffmpeg; }; } # conda-forge's has no SRT.
get_chromium() {
    has_command chromium || has_command google-chrome || install_from_apt chromium fonts-dejavu-core ||
        playwright install chromium
}
get_node() {
    has_command npm && node -e "process.exit(+(parseInt(process.versions.node) < $NODE_VERSION))" ||
        install_from_conda "nodejs=$NODE_VERSION" node npm
}
get_grpcurl() { has_command grpcurl || install_from_conda grpcurl grpcurl; }
get_netcat() { nc -h 2>&1 | grep -qw -- -N || install_from_apt netcat-openbsd; }
# Compose validates compose.yaml, which needs no Docker engine.
get_compose() {
    docker compose version >/dev/null 2>&1 || docker-compose version --short 2>/dev/null | grep -qv '^1\.' ||
        install_from_conda docker-compose docker-compose
}
get_hls_js() {
    grep -qs "\"version\": \"$HLS_JS_VERSION\"" "$tools/node_modules/hls.js/package.json" ||
        install_from_npm install --prefix "$tools" --save-exact "hls.js@$HLS_JS_VERSION"
}
get_node_example_packages() (
    cd examples/node && { npm ls >/dev/null 2>&1 || install_from_npm ci; }
)

for tool in ffmpeg chromium node grpcurl netcat compose hls_js node_example_packages; do
    "get_$tool" || missing="$missing $tool"
done
if [ "$missing" ]; then
    echo "get_test_tools: could not get$missing, so the tests that need them will skip" >&2
    [ -z "${CI:-}" ]
fi
