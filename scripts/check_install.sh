#!/bin/sh
# Install livesub outside the checkout, from a wheel and from the git URL of HEAD, and translate a file with each.
# Run from the repository root, with uv on PATH.
set -eu

checkout=$PWD
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

uv build --quiet --python .venv/bin/python --out-dir "$work_directory" # Builds the wheel from the source archive.
cd "$work_directory"
cp "$checkout/demo/clip.opus" .
unset PYTHONPATH
for source in ./livesub-*.whl "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"; do
    echo "Installing $source"
    uv venv --quiet --clear --python "$checkout/.venv/bin/python" environment
    uv pip install --quiet --python environment --constraints "$checkout/constraints.txt" "$source"
    environment/bin/livesub translate clip.opus --to de \
        --asr-model openai/whisper-tiny --mt-model google-t5/t5-small >translation.txt
    grep Bibliothek translation.txt || { echo "unexpected translation: $(cat translation.txt)" >&2; exit 1; }
done
