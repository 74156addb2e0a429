#!/usr/bin/env bash
# Translate with grpcurl, which learns the API by reflection: grpcurl.sh 127.0.0.1:50051 talk.wav
# Prints the session, and then each commit, as JSON.
set -euo pipefail

{
    echo '{"session": {"target_langs": ["de"]}}'
    # Each line of 64,000 characters decodes on its own, to 1.5 s of audio.
    ffmpeg -nostdin -loglevel error -i "$2" -f s16le -ar 16000 -ac 1 - |
        base64 | tr -d '\n' | fold -w 64000 | sed 's/.*/{"pcm": "&"}/'
} | grpcurl -plaintext -d @ "$1" livesub.v1.Gateway/Translate
