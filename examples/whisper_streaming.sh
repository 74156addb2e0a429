#!/bin/sh
# With `livesub serve --to de --tcp-port 43007`: sh whisper_streaming.sh 127.0.0.1:43007 talk.wav
# -N half-closes at the end of the audio, which brings the last words.
ffmpeg -nostdin -v error -i "$2" -f s16le -ac 1 -ar 16000 - | nc -N "${1%:*}" "${1##*:}"
