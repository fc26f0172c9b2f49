#!/bin/sh
# Stands in for an agent. It runs inside the sandbox, where the build server does not exist.
try() {
  echo "== $*"
  id=$(nemogate agent propose "$@" | sed -n 's/.*"id": "\(.*\)".*/\1/p')
  nemogate agent execute "$id" | grep -oE '"(outcome|reason|output)":"([^"\\]|\\.)+"' | awk -F: '!seen[$1]++'
}

try read-record job=42
try retry-build job=42 --idempotency-key retry-42
try delete-output job=17
