# Sourced by the setup scripts.

as_root() {
  if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

# need_packages NAME...: says which system packages are needed, and installs the missing ones.
need_packages() {
  local name missing=()
  echo "system packages: $*" >&2
  for name in "$@"; do
    [ "$(dpkg-query -W -f='${db:Status-Status}' "$name" 2>/dev/null)" = installed ] || missing+=("$name")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "installing with apt-get: ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# llvm_packages VERSION: what it takes to compile HIP with that clang.
llvm_packages() {
  echo "clang-$1 clang-tools-$1 lld-$1 llvm-$1"
  # Debian's 15 has its runtime in a package that clang brings along.
  [ "$1" -eq 15 ] || echo "libclang-rt-$1-dev"
}

BUILD_PACKAGES=(ccache g++ git python3-dev python3-venv)
