# shellcheck shell=bash
# What the scripts need from Debian 12, and how they get it.

# shellcheck disable=SC2034  # The scripts that source this file use the lists.
{
  lab_packages=(qemu-system-x86 busybox-static iproute2 kmod cpio socat xz-utils nftables procps
    ibverbs-providers ibverbs-utils librdmacm1)
}

PATH=$PATH:/usr/sbin:/sbin

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]
}

# Installs the packages that are missing. Needs root or sudo only if some are.
install_packages() {
  local package missing=()
  command -v dpkg-query >/dev/null || die "this script installs Debian packages and needs Debian: $*"
  for package; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || command -v sudo >/dev/null || die "ask root to run: apt-get install ${missing[*]}"
  echo "Installing ${missing[*]}" >&2
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}
