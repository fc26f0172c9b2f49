#!/bin/bash
# The virtual machine's first process. It lays out cgroups as systemd does, and runs the checks as each user.
set -eu
[[ $$ == 1 ]] || { echo "$0 runs only as a virtual machine's first process" >&2; exit 1; }
trap 'reboot -f' EXIT
export PATH=/usr/local/bin:/usr/bin
abi=$1
export ONLY=$2

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
mount --make-rshared /
ln -s /proc/self/fd /dev/fd
ip link set lo up
insmod /usr/lib/overlay.ko
ulimit -u 16384
# Whoever built the disk owns its files.
chown -Rh 0:0 /etc /home /image /root /run /tmp /usr /var
chown 1000:1000 /home/user

cd /sys/fs/cgroup
manager=user.slice/user@1000.service
mkdir -p system.slice/job.service user.slice/session.scope $manager/app.slice/shell.scope
for slice in . system.slice user.slice $manager $manager/app.slice; do
  echo '+cpu +memory +pids' >"$slice/cgroup.subtree_control"
done
chown -R 1000:1000 $manager
cd /

# run_as UID HOME CGROUP [ARGUMENT]
run_as() (
  echo "Linux $(uname -r), uid $1, in $3"
  echo 0 >"/sys/fs/cgroup/$3/cgroup.procs"
  exec setpriv --reuid "$1" --regid "$1" --clear-groups env -i PATH="$PATH" HOME="$2" ONLY="$ONLY" /usr/lib/checks/kernel.sh "$abi" "${@:4}"
)

verdict='every check passed'
run_as 0 /root system.slice/job.service || verdict=failed
run_as 1000 /home/user $manager/app.slice/shell.scope || verdict=failed
run_as 1000 /home/user user.slice/session.scope undelegated || verdict=failed
HOME=/tmp /usr/lib/checks/containers.sh /image || verdict=failed
echo "$verdict"
