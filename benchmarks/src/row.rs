//! A row: one kind of work, done by sdpx and by those it is compared with.

use anyhow::Result;
use serde::Serialize;

/// A fast transport must carry this much of the bytes before a figure counts as its own.
const PROVEN_SHARE: f64 = 0.9;
pub const SUBJECT: &str = "sdpx";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Unit {
    pub symbol: &'static str,
    pub higher_is_better: bool,
}

impl Unit {
    pub const fn rate(symbol: &'static str) -> Self {
        Self {
            symbol,
            higher_is_better: true,
        }
    }

    pub const fn cost(symbol: &'static str) -> Self {
        Self {
            symbol,
            higher_is_better: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Sample {
    pub value: f64,
    /// The share of the traffic that the kernel's TCP counters did not see, where it was checked.
    pub share_off_tcp: Option<f64>,
    /// Packets that the client's RDMA devices received.
    pub rdma_packets: Option<u64>,
    /// How many streams sdpx said were off TCP, and how many there were.
    pub upgraded_streams: Option<(usize, usize)>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self {
            value,
            ..Self::default()
        }
    }
}

/// What sdpx must achieve against a contender.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// At least this many times as fast.
    Times(f64),
    /// At most this much more, in the row's unit.
    Adds(f64),
}

struct Contender<'a> {
    name: &'static str,
    target: Option<Target>,
    run: Box<dyn FnMut() -> Result<Sample> + 'a>,
}

pub struct Row<'a> {
    pub name: String,
    unit: Unit,
    must_leave_tcp: bool,
    contenders: Vec<Contender<'a>>,
}

impl<'a> Row<'a> {
    pub fn new(
        name: impl Into<String>,
        unit: Unit,
        sdpx: impl FnMut() -> Result<Sample> + 'a,
    ) -> Self {
        Self {
            name: name.into(),
            unit,
            must_leave_tcp: true,
            contenders: Vec::new(),
        }
        .against(SUBJECT, None, sdpx)
    }

    pub fn against(
        mut self,
        name: &'static str,
        target: Option<Target>,
        run: impl FnMut() -> Result<Sample> + 'a,
    ) -> Self {
        self.contenders.push(Contender {
            name,
            target,
            run: Box::new(run),
        });
        self
    }

    /// For work where staying on TCP can be the right thing to do.
    pub fn on_any_transport(self) -> Self {
        Self {
            must_leave_tcp: false,
            ..self
        }
    }

    pub fn has(&self, contender: &str) -> bool {
        self.contenders.iter().any(|each| each.name == contender)
    }

    /// Takes the contenders in turn, each round starting with another, so that drift in the
    /// machine's speed falls on all alike. One that fails is not run again.
    pub fn measure(mut self, rounds: usize, only: &[String]) -> RowResult {
        self.contenders
            .retain(|each| only.is_empty() || only.iter().any(|name| name == each.name));
        let mut entries: Vec<_> = self
            .contenders
            .iter()
            .map(|each| Entry {
                name: each.name,
                target: each.target,
                ..Entry::default()
            })
            .collect();
        let count = entries.len();
        for index in
            (0..rounds).flat_map(|round| (0..count).map(move |turn| (round + turn) % count))
        {
            let entry = &mut entries[index];
            if entry.failure.is_none() {
                match (self.contenders[index].run)() {
                    Ok(sample) => entry.samples.push(sample),
                    Err(error) => entry.failure = Some(format!("{error:#}")),
                }
            }
        }
        for entry in entries.iter_mut().filter(|entry| entry.failure.is_none()) {
            entry.summary = Some(Summary::of(&entry.samples));
        }
        let mut result = RowResult {
            name: self.name,
            unit: self.unit,
            entries,
        };
        result.judge(self.must_leave_tcp);
        result
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Summary {
    pub median: f64,
    pub least: f64,
    pub most: f64,
    /// The lowest of the samples'.
    pub share_off_tcp: Option<f64>,
}

impl Summary {
    fn of(samples: &[Sample]) -> Self {
        let mut values: Vec<_> = samples.iter().map(|sample| sample.value).collect();
        Self {
            median: median(&mut values),
            least: values[0],
            most: values[values.len() - 1],
            share_off_tcp: samples
                .iter()
                .filter_map(|sample| sample.share_off_tcp)
                .reduce(f64::min),
        }
    }
}

/// Sorts `values`, which must not be empty.
pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// Whatever the figure, too many of the bytes went by TCP.
    MissedOnTcp,
    /// sdpx or the contender has no figure.
    NotMeasured,
}

#[derive(Debug, Default, Serialize)]
pub struct Entry {
    pub name: &'static str,
    pub samples: Vec<Sample>,
    pub failure: Option<String>,
    pub summary: Option<Summary>,
    /// How sdpx's median compares with this one: times as fast or, for [`Target::Adds`], the excess.
    pub comparison: Option<f64>,
    pub target: Option<Target>,
    pub verdict: Option<Verdict>,
}

#[derive(Debug, Serialize)]
pub struct RowResult {
    pub name: String,
    pub unit: Unit,
    #[serde(rename = "contenders")]
    pub entries: Vec<Entry>,
}

impl RowResult {
    pub fn subject(&self) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.name == SUBJECT)
    }

    fn judge(&mut self, must_leave_tcp: bool) {
        let ours = self.subject().and_then(|entry| entry.summary);
        let left_tcp = ours
            .and_then(|ours| ours.share_off_tcp)
            .is_some_and(|share| share >= PROVEN_SHARE);
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.name != SUBJECT)
        {
            entry.comparison = ours
                .zip(entry.summary)
                .map(|(ours, theirs)| match entry.target {
                    Some(Target::Adds(_)) => ours.median - theirs.median,
                    _ if self.unit.higher_is_better => ours.median / theirs.median,
                    _ => theirs.median / ours.median,
                });
            entry.verdict = entry.target.map(|target| match (entry.comparison, target) {
                (None, _) => Verdict::NotMeasured,
                _ if must_leave_tcp && !left_tcp => Verdict::MissedOnTcp,
                (Some(times), Target::Times(least)) if times >= least => Verdict::Met,
                (Some(excess), Target::Adds(most)) if excess <= most => Verdict::Met,
                _ => Verdict::Missed,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn verdict(unit: Unit, ours: f64, share: f64, theirs: f64, target: Target) -> Option<Verdict> {
        let row = Row::new("row", unit, || {
            Ok(Sample {
                share_off_tcp: Some(share),
                ..ours.into()
            })
        });
        row.against("peer", Some(target), || Ok(theirs.into()))
            .measure(3, &[])
            .entries[1]
            .verdict
    }

    #[test]
    fn verdicts_follow_the_unit_and_the_proof() {
        let (rate, cost, twice) = (Unit::rate("/s"), Unit::cost("ns"), Target::Times(2.0));
        assert_eq!(verdict(rate, 20.0, 1.0, 10.0, twice), Some(Verdict::Met));
        assert_eq!(verdict(rate, 19.0, 1.0, 10.0, twice), Some(Verdict::Missed));
        assert_eq!(
            verdict(rate, 99.0, 0.5, 10.0, twice),
            Some(Verdict::MissedOnTcp)
        );
        assert_eq!(verdict(cost, 5.0, 1.0, 10.0, twice), Some(Verdict::Met));
        assert_eq!(verdict(cost, 20.0, 1.0, 10.0, twice), Some(Verdict::Missed));
        assert_eq!(
            verdict(cost, 15.0, 1.0, 10.0, Target::Adds(5.0)),
            Some(Verdict::Met)
        );
        assert_eq!(
            verdict(cost, 16.0, 1.0, 10.0, Target::Adds(5.0)),
            Some(Verdict::Missed)
        );
    }

    #[test]
    fn contenders_take_turns_and_a_failure_gives_no_verdict() {
        let order = RefCell::new(String::new());
        let note = |letter| {
            order.borrow_mut().push(letter);
            anyhow::ensure!(letter != 'x', "broken");
            Ok(1.0.into())
        };
        let row = Row::new("row", Unit::rate("/s"), || note('a')).against("b", None, || note('b'));
        let result = row
            .against("x", Some(Target::Times(0.0)), || note('x'))
            .measure(3, &[]);
        assert_eq!(*order.borrow(), "abxbaab");
        assert_eq!(result.entries[2].verdict, Some(Verdict::NotMeasured));
    }

    #[test]
    fn medians() {
        assert_eq!(median(&mut [9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&mut [9.0, 1.0, 2.0, 4.0]), 3.0);
    }
}
