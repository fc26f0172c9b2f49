#!/usr/bin/env bash
# Builds the release archive and its checksum in target/dist, and prints the archive's path.
#
#   scripts/release.sh [--debug]    --debug packs an unoptimised binary, to try the script
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

case ${1:-} in
  '') profile=release built=release ;;
  --debug) profile=dev built=debug ;;
  *) echo "usage: $0 [--debug]" >&2 && exit 2 ;;
esac
cargo build --locked --profile "$profile"
target=$(realpath "${CARGO_TARGET_DIR:-target}")
nemogate=$target/$built/nemogate
name=$("$nemogate" --version | tr ' ' -)-$(uname -m)-linux${1:+-debug}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
share=$work/$name/share

# generate FILE COMMAND...
generate() {
  mkdir -p "$share/$(dirname "$1")"
  "${@:2}" >"$share/$1"
}

install -D "$nemogate" "$work/$name/bin/nemogate"
generate man/man1/nemogate.1 "$nemogate" manual
generate bash-completion/completions/nemogate "$nemogate" completions bash
generate zsh/site-functions/_nemogate "$nemogate" completions zsh
generate fish/vendor_completions.d/nemogate.fish "$nemogate" completions fish
generate nemogate/profile.schema.json "$nemogate" profile schema
generate doc/nemogate/THIRD-PARTY-NOTICES scripts/notices.py
cp -R LICENSE README.md docs deploy "$share/doc/nemogate/"

# The same files give the same archive.
mkdir -p "$target/dist"
cd "$target/dist"
tar --create --directory "$work" --sort=name --owner=0 --group=0 --numeric-owner \
  --mtime="@${SOURCE_DATE_EPOCH:-$(git -C "$OLDPWD" log -1 --format=%ct)}" "$name" | gzip --no-name >"$name.tar.gz"
sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
