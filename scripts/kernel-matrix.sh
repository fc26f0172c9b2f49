#!/usr/bin/env bash
# Boots Debian 12's cloud kernels under QEMU, with no network device, and checks nemogate on each.
#
#   scripts/kernel-matrix.sh [6.1|6.12]...    the binary is $NEMOGATE, or else a debug build
#   scripts/kernel-matrix.sh --fetch          only unpack the kernels into target/kernels; needs Debian 12's apt sources
#
# ONLY='lab|containers' runs just the checks whose FILE:NAME matches that regular expression.
# shellcheck source-path=SCRIPTDIR
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/guest/root.sh
umask 022
PATH=$PATH:/usr/sbin

declare -A package=([6.1]=linux-image-cloud-amd64 [6.12]=linux-image-6.12-cloud-amd64)
declare -A landlock_abi=([6.1]=2 [6.12]=6)
kernels=$PWD/target/kernels
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"

fail() {
  echo "kernel-matrix: $*" >&2
  exit 1
}

# The package is unpacked, never installed.
fetch() {
  local version=$1 image from=$work/$1
  [[ ! -e $kernels/$version/vmlinuz ]] || return 0
  image=$(apt-cache depends "${package[$version]}" | awk '/Depends: linux-image/ { print $2; exit }' || true)
  [[ $image ]] || fail "apt does not know ${package[$version]}: run apt-get update, or see docs/hosts.md if this is not Debian 12"
  mkdir -p "$from" "$kernels/$version"
  (cd "$from" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$image" && dpkg-deb --extract ./*.deb .)
  cp "$(find "$from" -name 'overlay.ko*')" "$kernels/$version/"
  cp "$from"/boot/vmlinuz-* "$kernels/$version/vmlinuz"
}

# These kernels have NVMe and ext4 built in, so the root is a real disk: pivot_root cannot leave an initramfs.
boot() {
  local version=$1 disk=$work/disk log=$work/log
  xz --decompress --stdout --force "$kernels/$version"/overlay.ko* >"$work/root/usr/lib/overlay.ko"
  rm -f "$disk"
  mke2fs -q -t ext4 -d "$work/root" "$disk" 2G >/dev/null
  timeout --foreground 3600 qemu-system-x86_64 -accel tcg -cpu max -m 1536 -nodefaults -nic none -display none -serial stdio -no-reboot \
    -drive "file=$disk,if=none,id=root,format=raw,cache=unsafe" -device nvme,drive=root,serial=root \
    -kernel "$kernels/$version/vmlinuz" \
    -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off root=/dev/nvme0n1 rootwait rw init=/usr/lib/checks/init.sh -- ${landlock_abi[$version]} ${ONLY:-.}" \
    </dev/null | sed -u 's/\r$//' | tee "$log"
  grep -qx 'every check passed' "$log" && grep -q '^  ok ' "$log"
}

if [[ ${1:-} == --fetch ]]; then
  for version in "${!package[@]}"; do fetch "$version"; done
  exit
fi
(($#)) || set -- 6.1 6.12
for version; do
  [[ ${package[$version]:-} ]] || fail "no such kernel: $version (choose from ${!package[*]})"
  fetch "$version"
done
[[ ${NEMOGATE:-} ]] || cargo build --locked --quiet
make_root "$work/root" "${NEMOGATE:-target/debug/nemogate}"
cp -al "$work/root" "$work/image"
mv "$work/image" "$work/root/"
failed=()
for version; do boot "$version" || failed+=("$version"); done
((${#failed[@]} == 0)) || fail "FAILED on Linux ${failed[*]}"
echo "kernel-matrix: passed on Linux $*"
