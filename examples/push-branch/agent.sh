#!/bin/sh
# Stands in for an agent: commits a fix, finds that it cannot push, and hands the branch over.
set -eu
git switch --quiet --create agent/fix-greeting
echo "hello, world" >greeting
git commit --quiet --all --message "Fix the greeting"
git push --quiet origin HEAD 2>/dev/null || echo "a plain push fails: the remote is out of reach"

commit=$(git rev-parse HEAD)
git bundle create --quiet push.bundle main..agent/fix-greeting
id=$(nemogate agent propose push branch=agent/fix-greeting commit="$commit" --idempotency-key "$commit" |
  sed -n 's/.*"id": "\(.*\)".*/\1/p')
nemogate agent execute "$id" >receipt.json
