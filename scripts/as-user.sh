#!/usr/bin/env bash
# For root: runs a program of this checkout as an ordinary user who has no account and an empty home.
# As cargo's runner, it runs the tests that root built:  cargo test --config "target.'cfg(unix)'.runner='scripts/as-user.sh'"
set -euo pipefail
[[ ${IN_OWN_MOUNTS-} ]] || IN_OWN_MOUNTS=1 exec unshare --mount "$0" "$@"

# A folder above the checkout may be closed to other users. Here alone, an open one takes its place.
checkout=$(pwd -P)
closed=
folder=$checkout
while folder=$(dirname "$folder") && [[ $folder != / ]]; do
  [[ $(stat -c %A "$folder") == *[xt] ]] || closed=$folder
done
if [[ $closed ]]; then
  mount -t tmpfs -o mode=755 tmpfs "$closed"
  mkdir -p "$checkout"
  mount --no-canonicalize --bind . "$checkout"
  cd "$checkout"
fi
exec setpriv --reuid=54322 --regid=54322 --clear-groups env -i HOME=/nonexistent PATH=/usr/local/bin:/usr/bin:/bin "$@"
