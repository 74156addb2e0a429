#!/bin/sh
# Create .venv with the Python version in .python-version, and put uv in .venv/bin. Run from the repository root.
# The interpreter is $PYTHON, else one that is installed, else a download by uv, else conda-forge's.
set -eu

UV_VERSION=0.14.1

version=$(cat .python-version)
tools=$PWD/.venv/tools

exit_with_error() { echo "$*" >&2; exit 1; }
has_command() { command -v "$1" >/dev/null 2>&1; }
has_required_version() { "$1" --version 2>/dev/null | grep -q "^Python $version\."; }

find_uv() {
    if uv pip install --help 2>/dev/null | grep -q -- --excludes; then # An older uv lacks this option.
        realpath "$(command -v uv)"
        return
    fi
    # Inside the checkout, pyenv's python3 fails unless the version in .python-version is installed.
    (cd / && "${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$tools/uv" "uv==$UV_VERSION") \
        >/dev/null 2>&1 && echo "$tools/uv/bin/uv"
}

find_python() {
    "$uv" python find --system --no-project "$version" 2>/dev/null && return
    UV_PYTHON_INSTALL_DIR=$tools/python "$uv" python install --no-bin "$version" >/dev/null 2>&1 &&
        UV_PYTHON_INSTALL_DIR=$tools/python "$uv" python find --managed-python --system "$version" && return
    for conda in micromamba mamba conda; do
        has_command $conda || continue
        $conda create --yes --quiet --prefix "$tools/conda-python" --override-channels --channel conda-forge \
            "python=$version" >/dev/null 2>&1 && echo "$tools/conda-python/bin/python" && return
    done
    return 1
}

if [ -e .venv/pyvenv.cfg ] && ! has_required_version .venv/bin/python; then
    echo "Replacing .venv, which does not use Python $version" >&2
    rm -rf .venv
fi
uv=$(find_uv) || exit_with_error "cannot install uv with pip: install it (https://docs.astral.sh/uv), then run make again"
python=${PYTHON:-$(find_python || true)}
has_required_version "$python" ||
    exit_with_error "livesub needs Python $version: install it, then run make PYTHON=/path/to/python$version"
"$uv" venv --quiet --seed --allow-existing --python "$python" .venv
cp "$uv" .venv/bin/uv.new
mv .venv/bin/uv.new .venv/bin/uv
