# shellcheck shell=bash
# Named checks that stop at their first failing command, and show their output only then.

failures=0

# check FUNCTION [ARGUMENT...]: runs it in a new folder under $HOME, unless $ONLY chooses others.
check() {
  local folder status
  [[ ${0##*/}:$1 =~ ${ONLY:-.} ]] || return 0
  folder=$(mktemp -d "$HOME/check.XXXXXX")
  (
    set -eux -o pipefail
    cd "$folder"
    "$@"
  ) </dev/null >"$folder.log" 2>&1
  status=$?
  if ((status == 0)); then
    echo "  ok      ${1//_/ }"
    sed -n 's/^note: /            /p' "$folder.log"
  else
    echo "  FAILED  ${1//_/ }"
    tail -n 150 "$folder.log" | sed 's/^/            /'
    failures=$((failures + 1))
  fi
}

# exits STATUS COMMAND...
exits() {
  local wanted=$1 status=0
  shift
  "$@" || status=$?
  ((status == wanted))
}

# says TEXT COMMAND...: the command may fail, but must print the text.
says() {
  local text=$1
  shift
  [[ $("$@" 2>&1) == *"$text"* ]]
}
