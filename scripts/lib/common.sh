# Sourced by every suite and benchmark. Sets ROOT and CACHE, and moves to ROOT.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${ASCEND_SFA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ascend-sfa}
mkdir -p "$CACHE"
cd "$ROOT"

fail() {
  echo "error: $*" >&2
  exit 1
}

# need PROGRAM REASON
need() {
  command -v "$1" >/dev/null || fail "$1 is not on PATH; it is needed $2"
}

# install_once NAME KEY COMMAND...: runs `COMMAND... $CACHE/NAME` unless that folder was completed for KEY.
install_once() {
  local name=$1 key=$2 folder=$CACHE/$1
  shift 2
  [[ -f $folder/.complete && $(<"$folder/.complete") == "$key" ]] && return
  echo "installing $name into $folder" >&2
  rm -rf "$folder"
  # A subshell in the background keeps `set -e` in force, which `||` on a plain call would turn off.
  ("$@" "$folder") >&2 &
  wait $! || fail "could not install $name"
  mkdir -p "$folder"
  printf '%s' "$key" >"$folder/.complete"
}

# apt_install PACKAGE...: installs the Debian packages that are missing.
apt_install() {
  local missing=() package
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  need apt-get "to install ${missing[*]}"
  ((EUID == 0)) || fail "run as root, or install these packages first: ${missing[*]}"
  apt-get -o DPkg::Lock::Timeout=300 update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends \
    "${missing[@]}" >&2 || fail "could not install ${missing[*]}"
}
