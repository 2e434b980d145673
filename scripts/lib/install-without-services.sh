#!/usr/bin/env bash
# Installs Debian packages, as root. The tests start servers of their own, so a server that this
# installs is neither started nor enabled; one that was there before is left as it is.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin DEBIAN_FRONTEND=noninteractive

new_services=()
for service in iperf3 memcached nginx postgresql redis-server rsync ssh; do
  [[ -e /etc/init.d/$service ]] || new_services+=("$service")
done

policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
  trap 'rm -f "$policy"' EXIT
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
fi

apt-get update -qq
apt-get install -y -qq --no-install-recommends --no-remove "$@" >/dev/null

for service in "${new_services[@]}"; do
  if compgen -G "/etc/rc2.d/S??$service" >/dev/null; then update-rc.d "$service" disable; fi
done
