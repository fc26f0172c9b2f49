#!/bin/sh
# Pushes a branch, handed over as a git bundle, to a bare repository that the agent cannot reach.
# Answer with `nemogate approvals --watch`.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
demo=$(mktemp -d)
trap 'rm -rf "$demo"' EXIT
export REMOTE="$demo/remote.git"

git init --quiet --bare --initial-branch main "$REMOTE"
git init --quiet --initial-branch main "$demo/workspace"
cd "$demo/workspace"
git config user.name "Example"
git config user.email "example@example.com"
git remote add origin "$REMOTE"
echo "helo" >greeting
git add greeting
git commit --quiet --message "Add a greeting"
git push --quiet origin main

nemogate run --profile "$here/profile.toml" -- "$here/agent.sh"

nemogate receipt verify receipt.json --key "$(nemogate log key)"
echo "on the remote: $(git -C "$REMOTE" log -1 --format=%s agent/fix-greeting)"
