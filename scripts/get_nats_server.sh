#!/bin/sh
# Put a nats-server executable in DEST_DIR, without root, on Linux or macOS.
# Uses the one on PATH, else the Debian or Ubuntu package, else the official release.
set -eu

VERSION=v2.15.1
RELEASE=https://github.com/nats-io/nats-server/releases/download/$VERSION

log_message() { echo "get_nats_server: $*" >&2; }
exit_with_error() { log_message "$@"; exit 1; }
has_command() { command -v "$1" >/dev/null 2>&1; }

# Private package lists and cache: this needs no root and does not modify the system's.
# The system's update hooks would write outside them, so they are cleared.
run_private_apt() {
    apt-get -qq -c "$work_directory/apt.conf" -o Dir::State::Lists="$work_directory/lists" \
        -o Dir::Cache="$work_directory/cache" -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none "$@" >&2
}

download_from_apt() {
    mkdir -p "$work_directory/lists/partial" "$work_directory/cache/archives/partial"
    printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$work_directory/apt.conf"
    # A broken third-party source fails the update, but the package may still be available.
    run_private_apt update || log_message "some package lists could not be fetched"
    (cd "$work_directory" && run_private_apt download nats-server) &&
        dpkg -x "$work_directory"/nats-server_*.deb "$work_directory/package" &&
        cp "$(find "$work_directory/package" -type f -path '*bin/nats-server')" "$work_directory/nats-server"
}

get_platform() {
    case $(uname -s) in
        Linux) os=linux ;;
        Darwin) os=darwin ;;
        *) exit_with_error "no release for $(uname -s): install nats-server and put it on PATH" ;;
    esac
    case $(uname -m) in
        x86_64 | amd64) echo "$os-amd64" ;;
        aarch64 | arm64) echo "$os-arm64" ;;
        *) exit_with_error "no release for $(uname -m): install nats-server and put it on PATH" ;;
    esac
}

download_file() {
    curl -fsSL --retry 2 --connect-timeout 20 -o "$work_directory/$1" "$RELEASE/$1" ||
        exit_with_error "cannot download $RELEASE/$1: install nats-server and put it on PATH"
}

compute_sha256() {
    if has_command sha256sum; then sha256sum <"$1"; else shasum -a 256 <"$1"; fi | cut -d ' ' -f 1
}

download_from_release() {
    has_command curl || exit_with_error "curl is needed to download nats-server"
    name=nats-server-$VERSION-$(get_platform)
    download_file SHA256SUMS
    download_file "$name.tar.gz"
    expected=$(awk -v file="$name.tar.gz" '$2 == file { print $1 }' "$work_directory/SHA256SUMS")
    if [ -z "$expected" ] || [ "$expected" != "$(compute_sha256 "$work_directory/$name.tar.gz")" ]; then
        exit_with_error "$name.tar.gz does not match the release's SHA256SUMS"
    fi
    tar -xzf "$work_directory/$name.tar.gz" -C "$work_directory"
    cp "$work_directory/$name/nats-server" "$work_directory/nats-server"
}

if [ $# -ne 1 ] || [ -z "$1" ]; then
    echo "usage: $0 DEST_DIR" >&2
    exit 2
fi
mkdir -p "$1"
target=$(CDPATH='' cd "$1" && pwd)/nats-server

# This also prevents a second run from linking the file to itself when DEST_DIR is on PATH.
if "$target" --version 2>/dev/null; then
    exit 0
fi
rm -f "$target"

if has_command nats-server; then
    installed=$(command -v nats-server)
    ln -s "$(CDPATH='' cd "$(dirname "$installed")" && pwd)/nats-server" "$target"
else
    work_directory=$(mktemp -d)
    trap 'rm -rf "$work_directory"' EXIT
    trap 'exit 1' HUP INT TERM
    if ! { has_command apt-get && has_command dpkg && download_from_apt; }; then
        log_message "no distribution package; downloading release $VERSION"
        download_from_release
    fi
    chmod 755 "$work_directory/nats-server"
    mv "$work_directory/nats-server" "$target"
fi
"$target" --version
