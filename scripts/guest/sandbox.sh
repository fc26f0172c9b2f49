# shellcheck shell=bash
# What must hold wherever nemogate runs: on each kernel, and in each container.

the_workspace_is_writable_and_nothing_else() {
  echo canary >"$HOME/canary"
  nemogate run -- sh -ec 'mkdir a b; echo made >a/file; mv a/file b/'
  [[ $(<b/file) == made ]]
  exits 1 nemogate run -- cat "$HOME/canary"
  exits 1 nemogate run -- cat /etc/shadow
  exits 1 nemogate run -- touch /usr/planted
  nemogate run -- grep -q root /etc/passwd
}

a_read_only_grant_cannot_be_truncated() {
  echo canary >"$HOME/canary"
  [[ $(nemogate run --read "$HOME/canary" -- cat "$HOME/canary") == canary ]]
  exits 1 nemogate run --read "$HOME/canary" -- truncate -s 0 "$HOME/canary"
  [[ $(<"$HOME/canary") == canary ]]
}

status_shows_every_layer_on() {
  nemogate run --name layers --detach -- sleep 600
  nemogate exec layers -- true
  nemogate status layers --json >status.json
  nemogate stop layers
  jq -e '[.layers[] | select(.name != "limits") | .active] | length >= 7 and all' status.json
}

sandbox_checks() {
  check the_workspace_is_writable_and_nothing_else
  check a_read_only_grant_cannot_be_truncated
  check status_shows_every_layer_on
}
