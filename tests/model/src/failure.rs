//! A violation and the moves that led to it, which print as a history.

use std::fmt;
use std::marker::PhantomData;

use crate::pipe::Pipe;
use crate::world::{Action, Move, Scenario, Violation, World};

pub struct Failure<P> {
    pub violation: Violation,
    pub scenario: Scenario,
    pub moves: Vec<Move>,
    pipe: PhantomData<P>,
}

impl<P> Failure<P> {
    pub(crate) fn new(violation: Violation, scenario: Scenario, moves: Vec<Move>) -> Self {
        Self {
            violation,
            scenario,
            moves,
            pipe: PhantomData,
        }
    }
}

impl<P: Pipe> fmt::Debug for Failure<P> {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        writeln!(to, "{:?} in {:?}", self.violation, self.scenario)?;
        let mut world = World::<P>::new(self.scenario);
        for &next @ Move { side, action, .. } in &self.moves {
            if !world.is_changed_by(next) && action == Action::Step {
                continue;
            }
            write!(to, "  {side} {action:?}")?;
            if let Some(calls) = next.pause_after {
                write!(to, ", paused after {calls} calls")?;
            }
            match &world.ends[usize::from(side)].stream {
                Some(stream) => writeln!(to, " -> {}", stream.phases())?,
                None => writeln!(to, " -> plain")?,
            }
        }
        Ok(())
    }
}
