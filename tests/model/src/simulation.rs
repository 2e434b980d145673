//! One random history for each seed, far longer than the search can reach.

use fastrand::Rng;

use crate::failure::Failure;
use crate::pipe::{LinkPlan, Pipe};
use crate::planted::Bug;
use crate::world::{Action, Move, Peer, Scenario, Violation, World};

/// Far more than it takes to finish any history.
const MOST_DUTIES: usize = 20_000;

fn scenario<P: Pipe>(rng: &mut Rng, bug: Option<Bug>) -> Scenario {
    let is_wary = rng.u8(..4) == 0;
    Scenario {
        peer: match rng.u8(..8) {
            0 => Peer::Impostor {
                is_wary: rng.bool(),
            },
            1..4 if P::CAN_BE_SHARED_MEMORY => Peer::SameHost,
            _ => Peer::OtherHost { is_wary },
        },
        bytes: [rng.u8(..30), rng.u8(..30)],
        window: rng.u8(1..8),
        is_tight: rng.u8(..4) == 0,
        starts_parked: rng.u8(..4) == 0,
        is_one_way: rng.u8(..8) == 0,
        starts_live: rng.u8(..4) == 0,
        upsets: rng.u8(..8),
        pauses: rng.u8(..),
        lies: rng.u8(..10),
        link: LinkPlan::random(rng),
        bug,
    }
}

/// How likely each side's actions are for a while. Very uneven, so that a program, a thread or a
/// path is often stalled or stopped while the rest runs on.
struct Mood {
    routine: [[u32; Action::ROUTINE.len()]; 2],
    upset: u32,
    is_calm: bool,
}

impl Mood {
    fn new(rng: &mut Rng, is_calm: bool) -> Self {
        let mut weight = || [1, 100, 400, 1600][rng.usize(..4)];
        Self {
            is_calm,
            upset: weight() / 16 + 1,
            routine: [(); 2].map(|()| Action::ROUTINE.map(|_| weight())),
        }
    }

    fn weight(&self, next: Move) -> u32 {
        let routine = Action::ROUTINE.iter().position(|&it| it == next.action);
        routine.map_or(self.upset, |at| self.routine[usize::from(next.side)][at])
    }

    fn choose(&self, world: &World<impl Pipe>, rng: &mut Rng) -> Option<Move> {
        let mut total = 0;
        let mut chosen = world
            .moves()
            .filter(|next| !(self.is_calm && next.action.is_upset()))
            .filter(|&next| {
                total += self.weight(next);
                rng.u32(..total) < self.weight(next)
            })
            .last()?;
        if world.may_pause(chosen) && rng.u8(..3) == 0 {
            chosen.pause_after = Some(rng.u8(1..12));
        }
        Some(chosen)
    }
}

/// Returns the world at rest.
pub fn simulate<P: Pipe>(seed: u64, bug: Option<Bug>) -> Result<World<P>, Failure<P>> {
    let rng = &mut Rng::with_seed(seed);
    let scenario = scenario::<P>(rng, bug);
    let mut world = World::new(scenario);
    let length = rng.usize(10..P::LONGEST_HISTORY);
    // Without a calm start, most streams would be upset before their pipes had carried a byte.
    let calm = if rng.u8(..4) == 0 {
        0
    } else {
        rng.usize(..length)
    };
    let (mut moves, mut mood) = (Vec::new(), Mood::new(rng, calm > 0));
    let violation = loop {
        if rng.u8(..24) == 0 {
            mood = Mood::new(rng, moves.len() < calm);
        }
        let random = (moves.len() < length).then(|| mood.choose(&world, rng));
        if let Some(next) = random.flatten() {
            world.apply(next);
            moves.push(next);
        } else if !world.do_duty(|next| moves.push(next)) {
            break world.check_rest();
        } else if moves.len() > length + MOST_DUTIES {
            world.violate(Violation::NeverAtRest);
        }
        if world.violation.is_some() {
            break world.violation;
        }
    };
    match violation {
        None => Ok(world),
        Some(violation) => Err(Failure::new(violation, scenario, moves)),
    }
}
