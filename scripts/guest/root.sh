# shellcheck shell=bash
# Builds a small root filesystem from this machine's programs, for the virtual machine and its containers.

guest=$(dirname "${BASH_SOURCE[0]}")

# add_program ROOT FILE [PATH]: copies a program, and the libraries that it loads.
add_program() {
  local root=$1 file=$2 library
  install -D "$file" "$root/${3:-usr/bin/${file##*/}}"
  for library in $(ldd "$file" 2>/dev/null | grep -o '/[^ ]*'); do
    [[ -e $root$library ]] || install -D "$library" "$root$library"
  done
}

# make_root ROOT NEMOGATE
make_root() {
  local root=$1 nemogate=$2 name
  mkdir -p "$root"/{dev,etc,home/user,proc,root,run,sys,tmp,usr/{bin,lib,lib64},var}
  chmod 755 "$root"
  chmod 1777 "$root/tmp"
  for name in bin lib lib64; do ln -s "usr/$name" "$root/$name"; done
  for name in bash busybox crun curl git jq setpriv sh; do
    add_program "$root" "$(PATH=/usr/bin:/bin command -v "$name")"
  done
  for name in $("$root/bin/busybox" --list); do
    [[ -e $root/bin/$name ]] || ln -s busybox "$root/bin/$name"
  done
  add_program "$root" "$nemogate" usr/local/bin/nemogate
  cc -O -o "$root/bin/burst" "$guest/burst.c"
  install -D -t "$root/usr/lib/checks" "$guest"/*.{sh,json} "$guest/../../deploy/seccomp.json"
  install "$guest/../../deploy/job.sh" "$root/usr/local/bin/nemogate-job"
  printf '%s\n' root:x:0:0::/root:/bin/sh user:x:1000:1000::/home/user:/bin/sh >"$root/etc/passwd"
  printf '%s\n' root:x:0: user:x:1000: >"$root/etc/group"
  echo '127.0.0.1 localhost' >"$root/etc/hosts"
  : >"$root/etc/resolv.conf"
  (umask 077 && echo canary >"$root/etc/shadow")
}
