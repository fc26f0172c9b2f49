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

only_allowed_requests_pass_the_gateway() {
  local port=$((8000 + UID)) ask=(curl -s -o /dev/null -w '%{http_code}')
  echo served >index.html
  httpd -f -p "127.0.0.1:$port" &
  # shellcheck disable=SC2064
  trap "kill $!" EXIT
  curl -s --retry 9 --retry-connrefused "127.0.0.1:$port"
  printf '%s\n' '[[network.allow]]' 'host = "a.test"' 'requests = ["GET /**"]' "connect_to = '127.0.0.1:$port'" >"$HOME/net.toml"
  [[ $(nemogate run --profile "$HOME/net.toml" -- curl -s http://a.test/) == served ]]
  [[ $(nemogate run --profile "$HOME/net.toml" -- "${ask[@]}" -X POST https://a.test/) == 403 ]]
  [[ $(nemogate run -- "${ask[@]}" http://a.test/) == 403 ]]
  [[ $(nemogate run --host-port $port -- curl -s "127.0.0.1:$port") == served ]]
}

a_planted_git_hook_does_not_stay() {
  git init -q .
  nemogate run -- sh -c 'echo kept >file; mkdir -p .git/hooks .vscode; echo planted | tee .git/hooks/pre-commit .vscode/tasks.json; true'
  [[ $(<file) == kept && ! -e .git/hooks/pre-commit && ! -e .vscode/tasks.json ]]
}

sandbox_checks() {
  check only_allowed_requests_pass_the_gateway
  check a_planted_git_hook_does_not_stay
  check the_workspace_is_writable_and_nothing_else
  check a_read_only_grant_cannot_be_truncated
  check status_shows_every_layer_on
}
