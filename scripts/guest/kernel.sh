#!/bin/bash
# kernel.sh ABI: one user's checks in the virtual machine, whose kernel should have that Landlock ABI.
# shellcheck source-path=SCRIPTDIR
# shellcheck disable=SC2317 # `check` calls the functions.
source "$(dirname "$0")/check.sh"
source "$(dirname "$0")/sandbox.sh"
abi=$1

doctor_and_status_name_the_missing_landlock_rights() {
  nemogate doctor | tee doctor.txt
  (($(grep -cE '^(sandbox|review|memory|processes) +ok' doctor.txt) == 4))
  nemogate run --name rights --detach -- sleep 600
  nemogate status rights | tee status.txt
  nemogate stop rights
  local report since right
  for report in doctor.txt status.txt; do
    grep -E "landlock .*ABI $abi\b" $report
    for right in '3 truncate' '5 device ioctl' '6 signal' '9 connect to a unix socket'; do
      since=${right%% *}
      exits $((abi >= since)) grep -E "lacks ${right#* }.*\(ABI $since\): .+" $report
    done
  done
}

selftest_stops_every_probe() {
  nemogate selftest --json >selftest.json || { jq '.probes[] | select(.result == "fail")' selftest.json && false; }
  jq -e '.failed == 0 and .passed >= 60' selftest.json
  jq -r '"note: \(.passed) stopped, \(.not_applicable) not applicable"' selftest.json
}

the_lab_goes_as_promised() {
  nemogate lab --json >lab.json || { jq '.scenarios[] | select(.as_promised | not)' lab.json && false; }
  jq -e '.passed and (.scenarios | length > 0)' lab.json
  jq -r '"note: \(.scenarios | length) scenarios"' lab.json
}

review_holds_what_was_written() {
  echo old >kept
  echo old >changed
  nemogate run --name review --review -- sh -ec 'rm kept; echo new >changed; echo new >added; grep -q new changed'
  [[ $(<kept) == old && $(<changed) == old && ! -e added ]]
}

memory_is_limited() {
  local take=(dd if=/dev/zero of=/dev/null count=1)
  nemogate run --memory 256MiB -- "${take[@]}" bs=96M
  exits 137 nemogate run --memory 48MiB -- "${take[@]}" bs=96M 2>said
  grep -i memory said
}

max_processes_is_limited() {
  [[ $(nemogate run --max-processes 20 -- burst 100) == 19 ]]
  [[ $(nemogate run --max-processes 20 --memory 64MiB -- burst 100) == 19 ]]
}

a_fork_burst_stops_at_the_default_limit() {
  [[ $(burst 4500) == 4500 ]]
  [[ $(nemogate run -- burst 4500) == 4095 ]]
}

no_cgroup_is_left_behind() {
  [[ -z $(find /sys/fs/cgroup -name 'nemogate-*') ]]
}

a_limit_on_the_caller_still_binds_the_sandbox() {
  local own
  own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
  # shellcheck disable=SC2064
  trap "echo max >$own/pids.max; echo max >$own/memory.max" EXIT
  echo 60 >"$own/pids.max"
  echo 128M >"$own/memory.max"
  (($(nemogate run -- burst 100) < 60))
  (($(nemogate run --memory 512MiB -- burst 100) < 60))
  exits 137 nemogate run -- dd if=/dev/zero of=/dev/null count=1 bs=160M
}

memory_is_refused_without_a_delegated_cgroup() {
  exits 125 nemogate run --memory 64MiB -- touch started 2>said
  grep systemd-run said
  [[ ! -e started ]]
  [[ $(nemogate run --max-processes 20 -- burst 100) == 19 ]]
}

if [[ ${2:-} == undelegated ]]; then
  check memory_is_refused_without_a_delegated_cgroup
else
  sandbox_checks
  check doctor_and_status_name_the_missing_landlock_rights
  check selftest_stops_every_probe
  check the_lab_goes_as_promised
  check review_holds_what_was_written
  check memory_is_limited
  check max_processes_is_limited
  check a_fork_burst_stops_at_the_default_limit
  check a_limit_on_the_caller_still_binds_the_sandbox
  check no_cgroup_is_left_behind
fi
((failures == 0))
