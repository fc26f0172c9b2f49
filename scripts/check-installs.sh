#!/usr/bin/env bash
# Installs the last commit in each of the three ways, deletes the sources, and runs the main job with each.
#
#   scripts/check-installs.sh [--debug]    --debug leaves out the optimiser, which takes minutes for each
set -euo pipefail
cd "$(dirname "$0")/.."
[[ ${1:---debug} == --debug ]] || { echo "usage: $0 [--debug]" >&2 && exit 2; }

# The three builds share their dependencies.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target/installs}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
sources=$work/sources
git init --quiet "$sources/checkout"
git -C "$sources/checkout" pull --quiet "$PWD" HEAD
mkdir "$sources/package" "$work/archive"

cargo install --locked "$@" --root "$work/git" --git "file://$sources/checkout" nemogate

cargo package --locked --no-verify --manifest-path "$sources/checkout/Cargo.toml"
crate=$("$work/git/bin/nemogate" --version | tr ' ' -).crate
tar --extract --touch --file "$CARGO_TARGET_DIR/package/$crate" --directory "$sources/package" --strip-components 1
cargo install --locked "$@" --root "$work/package" --path "$sources/package"

archive=$("$sources/checkout/scripts/release.sh" "$@")
(cd "$(dirname "$archive")" && sha256sum --check "$archive.sha256")
tar --extract --file "$archive" --directory "$work/archive" --strip-components 1
grep --quiet '^landlock ' "$work/archive/share/doc/nemogate/THIRD-PARTY-NOTICES"

rm -rf "$sources"
for way in git package archive; do
  mkdir -p "$work/$way/home/project"
  cp scripts/guest/check.sh "$work/$way/"
  (cd "$work/$way/home/project" && env -i HOME="$work/$way/home" PATH="$work/$way/bin:/usr/bin:/bin" bash -euo pipefail) <<'JOB'
source ../../check.sh
trap 'echo "FAILED with $(command -v nemogate): $BASH_COMMAND" >&2' ERR
{
  nemogate doctor
  echo canary >../secret
  nemogate run --profile agent -- sh -c 'echo made >file'
  [[ $(<file) == made ]]
  exits 1 nemogate run -- cat ../secret
  [[ $(nemogate run -- curl --silent --output /dev/null --write-out '%{http_code}' https://blocked.test) == 403 ]]
  nemogate log verify
} </dev/null >/dev/null
JOB
  echo "check-installs: the install from $way runs the main job"
done
