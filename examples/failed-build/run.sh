#!/bin/sh
# Three outcomes: reading a failed build's record is allowed, retrying the build waits for one
# approval, and deleting another job's output is refused. Answer with `nemogate approvals --watch`.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
demo=$(mktemp -d)
export BUILDS="$demo/builds"
mkdir -p "$BUILDS/42" "$BUILDS/17" "$demo/workspace"
cd "$demo/workspace"
trap 'nemogate taint clear >/dev/null; rm -rf "$demo"' EXIT

printf 'job 42: failed\nthe package mirror timed out\n' >"$BUILDS/42/record"
echo "the output of job 17" >"$BUILDS/17/output"
: >"$BUILDS/queue"

nemogate run --profile "$here/profile.toml" -- "$here/agent.sh"

echo "== on the build server"
echo "queued: $(cat "$BUILDS/queue")"
echo "still there: $(cat "$BUILDS/17/output")"
