#!/usr/bin/env bash
# Translate with curl: curl_sse.sh 127.0.0.1:8080 talk.wav
# Prints each commit as a server-sent event, and then the whole text.
set -euo pipefail

id=curl-$$-$RANDOM
sessions=http://$1/v1/sessions
call() { curl --silent --show-error --fail --no-buffer "$@"; }

call "$sessions" --header 'Content-Type: application/json' --data "{\"id\": \"$id\", \"to\": [\"de\"]}" >/dev/null
call "$sessions/$id/media" --upload-file "$2" >/dev/null
call "$sessions/$id/languages/de/events"
call "$sessions/$id/languages/de/transcript"
