# Sourced by the check scripts, which show each command and stop at the first that goes otherwise.

# check CODE PATTERN COMMAND...: the command must exit with CODE, and print something that matches PATTERN.
check() {
  local wanted=$1 pattern=$2 code=0 output
  shift 2
  printf '\n$ %s\n' "$*"
  output=$("$@" 2>&1) || code=$?
  echo "$output"
  [ "$code" -eq "$wanted" ] || { echo "CHECK FAILED: exit $code, not $wanted" >&2; exit 1; }
  grep -Eq -- "$pattern" <<<"$output" || { echo "CHECK FAILED: nothing matches '$pattern'" >&2; exit 1; }
}
