# shellcheck shell=bash
# What the scripts need from Debian 12, and how they get it.

# shellcheck disable=SC2034  # The scripts that source this file use the lists.
{
  lab_packages=(
    busybox-static iproute2 kmod cpio socat xz-utils nftables procps ibverbs-providers ibverbs-utils librdmacm1
    # What the QEMU that the lab unpacks is linked with.
    libaio1 libbpf1 libcapstone4 libfdt1 libfuse3-3 libglib2.0-0 libjpeg62-turbo libnuma1 libpixman-1-0 libpmem1
    libpng16-16 libsasl2-2 libslirp0 liburing2 libvdeplug2 libgnutls30 libseccomp2 libudev1 libzstd1
  )
  test_packages=(
    binutils dpkg-dev strace openssl python3 libpython3.11-testsuite libjemalloc2 libtcmalloc-minimal4
    iperf3 sockperf qperf redis-server redis-tools nginx postgresql-15 memcached libmemcached-tools
    openssh-server openssh-client rsync curl nodejs default-jdk-headless golang-go liburing-dev
  )
}

oldest_rust=1.95
PATH=$PATH:/usr/sbin:/sbin

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Prints the script's opening comment and exits: with success only if the argument asked for help.
usage() {
  sed -n '2,/^set /s/^# \?//p' "${BASH_SOURCE[-1]}" >&2
  [[ $1 == --help || $1 == -h ]] && exit 0
  exit 2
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
  as_root bash "${BASH_SOURCE[0]%/*}/install-without-services.sh" "${missing[@]}"
}

has_recent_rust() {
  local version
  version=$(rustc --version 2>/dev/null) && command -v cargo >/dev/null &&
    printf '%s\n' "rustc $oldest_rust" "$version" | sort -CV
}

# Uses the Rust that is there. Without one it takes Debian's rustc-web, as plain rustc is too old.
install_rust() {
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  install_packages gcc libc6-dev ca-certificates
  command -v rustc >/dev/null || install_packages rustc-web cargo-web
  has_recent_rust ||
    die "sdpx needs Rust $oldest_rust or later, with cargo: run 'rustup update', or 'apt-get install rustc-web cargo-web'"
}

# Builds the library and the command, unless SDPX_BUILD_DIR names a build to use instead.
build_release() {
  install_rust
  [[ -n ${SDPX_BUILD_DIR:-} ]] || cargo build --release --locked --target-dir target
  build=$(realpath "${SDPX_BUILD_DIR:-target/release}")
  [[ -x $build/sdpx ]] || die "no sdpx in $build"
}
