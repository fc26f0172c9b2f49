#!/usr/bin/env bash
# Installs the programs that the tests drive, and runs the tests. Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A package_of=(
  [curl]=curl [gcc]=gcc [git]=git [git-lfs]=git-lfs [groff]=groff-base [ip]=iproute2 [jq]=jq [make]=make
  [node]=nodejs [openssl]=openssl [python3]=python3 [tmux]=tmux [unshare]=util-linux
)
missing=()
for program in "${!package_of[@]}"; do
  # The tests look in the system's folders only.
  PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin command -v "$program" >/dev/null || missing+=("${package_of[$program]}")
done
((${#missing[@]} == 0)) || scripts/packages.sh "${missing[@]}"
exec cargo test --locked "$@"
