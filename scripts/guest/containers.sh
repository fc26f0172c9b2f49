#!/bin/bash
# containers.sh IMAGE: runs nemogate under crun, with an overlay of that folder as the root.
# shellcheck source-path=SCRIPTDIR
# shellcheck disable=SC2317,SC2016 # `check` calls the functions, and jq expands its own variables.
here=$(dirname "$(realpath "$0")")
source "$here/check.sh"
image=$1

# Each is a jq filter over the container's configuration.
as_user=.
as_root='.process.user = {uid: 0, gid: 0} | .process.env[1] = "HOME=/root" | .process.noNewPrivileges = false
  | (["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETGID",
      "SETPCAP", "SETUID", "SYS_CHROOT", "AUDIT_WRITE"] | map("CAP_" + .)) as $usual
  | .process.capabilities = {bounding: $usual, effective: $usual, permitted: $usual}'
as_pod='.root.readonly = true | .linux.namespaces += [{type: "user"}]
  | .linux.uidMappings = [{containerID: 0, hostID: 200000, size: 65536}] | .linux.gidMappings = .linux.uidMappings
  | .mounts += [("/home/user", "/tmp") | {destination: ., type: "tmpfs", source: "tmpfs", options: ["mode=777"]}]'
default_seccomp='.linux.seccomp.syscalls |= map(select(.comment | startswith("default:")))'
masked_proc='.linux.maskedPaths = ["/proc/kcore", "/proc/keys", "/proc/timer_list"] | .linux.readonlyPaths = ["/proc/sys"]'

# in_container FILTER SCRIPT
in_container() (
  bundle=$(mktemp -d "$PWD/bundle.XXXXXX")
  chmod 755 "$PWD" "$bundle"
  cd "$bundle" || exit
  mkdir root upper work
  cp "$image"/etc/{hosts,resolv.conf} .
  mount -t overlay -o "lowerdir=$image,upperdir=upper,workdir=work" overlay root
  trap 'umount root' EXIT
  chown 1000:1000 root/home/user
  touch root/run/.containerenv
  jq --slurpfile seccomp "$here/seccomp.json" --arg script "$2" \
    '.linux.seccomp = $seccomp[0] | .process.args = ["bash", "-ec", $script] | '"$1" "$here/container.json" >config.json
  # Through a pipe, since crun changes the owner of the streams that it is given.
  : | crun --root "$bundle/state" run check 2>&1 | cat
)

works() {
  in_container "$1" 'nemogate doctor; set +e; . /usr/lib/checks/check.sh; . /usr/lib/checks/sandbox.sh; sandbox_checks; exit $failures'
}

# is_refused FILTER CURE: `doctor` and `run` both name the cure, and the command does not start.
is_refused() {
  in_container "$1" '. /usr/lib/checks/check.sh; cd "$(mktemp -d)"
    exits 125 nemogate doctor; exits 125 nemogate run -- touch started; [[ ! -e started ]]' | tee said
  (($(grep -c "cure: .*$2" said) == 2))
}

works_for_an_ordinary_user() { works "$as_user"; }
works_for_root() { works "$as_root"; }
works_in_a_pod_with_a_user_namespace() { works "$as_pod"; }
selftest_passes_in_a_pod() { in_container "$as_pod" 'nemogate selftest'; }
the_default_seccomp_profile_is_diagnosed() { is_refused "$default_seccomp" seccomp=deploy/seccomp.json; }
the_default_seccomp_profile_is_diagnosed_for_root() { is_refused "$as_root | $default_seccomp" seccomp=deploy/seccomp.json; }
a_masked_proc_is_diagnosed() { is_refused "$masked_proc" systempaths=unconfined; }
root_without_capabilities_is_diagnosed() { is_refused "$as_root | .process.capabilities = {}" SETFCAP; }

a_memory_limit_is_refused_without_a_cgroup() {
  in_container "$as_root" '. /usr/lib/checks/check.sh; cd "$(mktemp -d)"; exits 125 nemogate run --memory 1GiB -- true'
}

every_added_call_is_needed() {
  local script='cd "$(mktemp -d)"; printf "[filesystem]\ntmp_size = \"8MiB\"\n" >../small.toml; nemogate run --profile ../small.toml -- true'
  local added='.syscalls | to_entries[] | select(.value.comment | startswith("nemogate:")) | "\(.key) \(.value.names[])"'
  local calls call
  in_container "$as_user" "$script"
  mapfile -t calls < <(jq -r "$added" "$here/seccomp.json")
  ((${#calls[@]} > 0))
  for call in "${calls[@]}"; do
    exits 125 in_container ".linux.seccomp.syscalls[${call% *}].names -= [\"${call#* }\"]" "$script"
  done
}

a_job_streams_its_audit_log() {
  in_container "$as_pod" 'cd "$(mktemp -d)"; digest=$(nemogate blueprint list | grep -o "sha256:.*")
    nemogate-job --digest "$digest" -- echo printed 2>/dev/null' | tee stream
  jq -es 'length >= 2' stream
  exits 1 grep -x printed stream
}

echo "Linux $(uname -r), under crun"
check works_for_an_ordinary_user
check works_for_root
check works_in_a_pod_with_a_user_namespace
check selftest_passes_in_a_pod
check the_default_seccomp_profile_is_diagnosed
check the_default_seccomp_profile_is_diagnosed_for_root
check a_masked_proc_is_diagnosed
check root_without_capabilities_is_diagnosed
check a_memory_limit_is_refused_without_a_cgroup
check every_added_call_is_needed
check a_job_streams_its_audit_log
((failures == 0))
