//! Breadth-first search of every state, so that a failure comes with its shortest history.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::failure::Failure;
use crate::pipe::Imitation;
use crate::world::{Move, Scenario, World};

/// Returns the number of states. They are told apart by 64-bit hashes.
pub fn search(scenario: Scenario) -> Result<usize, Failure<Imitation>> {
    let start = World::<Imitation>::new(scenario);
    let mut seen = FxHashSet::from_iter([start.fingerprint()]);
    // Each state's parent, and the move from there.
    let mut history: Vec<(Option<u32>, Move)> = Vec::new();
    let mut queue = VecDeque::from([(None, Box::new(start))]);
    while let Some((place, world)) = queue.pop_front() {
        let at_rest = || {
            world
                .check_rest()
                .filter(|_| !World::clone(&world).do_duty(drop))
        };
        if let Some(violation) = world.violation.or_else(at_rest) {
            let places = std::iter::successors(place, |&at: &u32| history[at as usize].0);
            let mut moves: Vec<_> = places.map(|at| history[at as usize].1).collect();
            moves.reverse();
            return Err(Failure::new(violation, scenario, moves));
        }
        for mut next in world.moves() {
            next.pause_after = world.may_pause(next).then_some(1);
            loop {
                let mut after = World::clone(&world);
                after.apply(next);
                let was_paused = next.pause_after.filter(|_| after.is_paused(next.side));
                if seen.insert(after.fingerprint()) || after.violation.is_some() {
                    queue.push_back((Some(history.len() as u32), Box::new(after)));
                    history.push((place, next));
                }
                match was_paused {
                    Some(calls) => next.pause_after = Some(calls + 1),
                    None => break,
                }
            }
        }
    }
    Ok(seen.len())
}
