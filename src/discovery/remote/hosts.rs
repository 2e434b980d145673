//! Paces look-ups to each host, and remembers the hosts that RDMA does not reach.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::discovery::SearchId;

/// The connection manager's datagrams share one small queue on each host.
const MOST_LOOK_UPS: usize = 32;
const SHORTEST_BAN: Duration = Duration::from_secs(1);
const LONGEST_BAN: Duration = Duration::from_secs(16);

/// The local address and the peer's: each pair may take another adapter and path.
pub type Path = (IpAddr, IpAddr);

#[derive(Default)]
struct Traffic {
    in_flight: usize,
    waiting: VecDeque<SearchId>,
}

struct Ban {
    until: Instant,
    length: Duration,
}

#[derive(Default)]
pub struct Hosts {
    traffic: HashMap<Path, Traffic>,
    bans: HashMap<Path, Ban>,
}

impl Hosts {
    /// Whether the search may look up now. If not, [`Self::leave`] names it later.
    pub fn enter(&mut self, path: Path, search: SearchId) -> bool {
        let traffic = self.traffic.entry(path).or_default();
        let has_room = traffic.in_flight < MOST_LOOK_UPS;
        match has_room {
            true => traffic.in_flight += 1,
            false => traffic.waiting.push_back(search),
        }
        has_room
    }

    /// Ends a look-up, and passes its place to the search that it returns.
    pub fn leave(&mut self, path: Path) -> Option<SearchId> {
        let traffic = self.traffic.get_mut(&path)?;
        let next = traffic.waiting.pop_front();
        traffic.in_flight -= usize::from(next.is_none());
        if traffic.in_flight == 0 {
            self.traffic.remove(&path);
        }
        next
    }

    pub fn is_banned(&self, path: Path, now: Instant) -> bool {
        self.bans.get(&path).is_some_and(|ban| now < ban.until)
    }

    /// The host's kernel did not answer. Each ban in a row lasts twice as long.
    pub fn ban(&mut self, path: Path, now: Instant) {
        self.bans.retain(|_, ban| now < ban.until + 4 * LONGEST_BAN);
        let length =
            (self.bans.get(&path)).map_or(SHORTEST_BAN, |ban| LONGEST_BAN.min(2 * ban.length));
        let until = now + length;
        self.bans.insert(path, Ban { until, length });
    }

    pub fn answered(&mut self, path: Path) {
        self.bans.remove(&path);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn path(last: u8) -> Path {
        (
            Ipv4Addr::new(192, 0, 2, 1).into(),
            Ipv4Addr::new(192, 0, 2, last).into(),
        )
    }

    #[test]
    fn a_ban_expires_grows_and_spares_other_hosts() {
        let (mut hosts, now) = (Hosts::default(), Instant::now());
        hosts.ban(path(2), now);
        assert!(hosts.is_banned(path(2), now) && !hosts.is_banned(path(3), now));
        assert!(!hosts.is_banned(path(2), now + SHORTEST_BAN));
        hosts.ban(path(2), now);
        assert!(hosts.is_banned(path(2), now + SHORTEST_BAN));
        hosts.answered(path(2));
        assert!(!hosts.is_banned(path(2), now));
    }

    #[test]
    fn a_slow_host_delays_only_its_own_searches() {
        let mut hosts = Hosts::default();
        assert!((0..MOST_LOOK_UPS).all(|n| hosts.enter(path(2), SearchId(n as u64))));
        assert!(!hosts.enter(path(2), SearchId(100)));
        assert!(hosts.enter(path(3), SearchId(101)));
        assert_eq!(hosts.leave(path(2)), Some(SearchId(100)));
        assert!((0..MOST_LOOK_UPS).all(|_| hosts.leave(path(2)).is_none()));
        assert!(!hosts.traffic.contains_key(&path(2)));
    }
}
