#!/bin/sh
# `nemogate run "$@"`, with its audit log on standard output as JSON Lines, for a log collector.
# The command's own output goes to standard error, so that it cannot forge a record.

name=job-$(od -An -N4 -tx4 /dev/urandom | tr -d ' ')
nemogate run --name "$name" --no-ask "$@" >&2 &
run=$!
trap 'kill -TERM "$run"' TERM INT

# A run that is refused may never have a log.
until nemogate log "$name" >/dev/null 2>&1 || ! kill -0 "$run" 2>/dev/null; do sleep 0.05; done
nemogate log "$name" --json --follow &
stream=$!

# A trapped signal ends `wait` early.
until wait "$run"; status=$?; ! kill -0 "$run" 2>/dev/null; do :; done
if ! wait "$stream" && [ "$status" = 0 ]; then status=125; fi
exit "$status"
