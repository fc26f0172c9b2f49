#!/usr/bin/env bash
# Installs the Debian packages that are named, unless they are all there.
set -euo pipefail

dpkg-query --status "$@" >/dev/null 2>&1 && exit
as_root=()
((EUID == 0)) || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
