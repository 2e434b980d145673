//! One random history for each seed, far longer than the search can reach.

use fastrand::Rng;

use crate::planted::Bug;
use crate::world::{Action, Failure, Move, Peer, Scenario, World};

fn scenario(rng: &mut Rng, bug: Option<Bug>) -> Scenario {
    let is_wary = rng.u8(..4) == 0;
    Scenario {
        peer: match rng.u8(..8) {
            0 => Peer::Impostor {
                is_wary: rng.bool(),
            },
            1..4 => Peer::SameHost,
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
        bug,
    }
}

/// How likely each side's actions are for a while. Very uneven, so that a program, a thread or a
/// path is often stalled or stopped while the rest runs on.
struct Mood {
    routine: [[u32; Action::ROUTINE.len()]; 2],
    upset: u32,
}

impl Mood {
    fn new(rng: &mut Rng) -> Self {
        let mut weight = || [1, 100, 400, 1600][rng.usize(..4)];
        Self {
            upset: weight() / 16 + 1,
            routine: [(); 2].map(|()| Action::ROUTINE.map(|_| weight())),
        }
    }

    fn weight(&self, next: Move) -> u32 {
        let routine = Action::ROUTINE.iter().position(|&it| it == next.action);
        routine.map_or(self.upset, |at| self.routine[usize::from(next.side)][at])
    }

    fn choose(&self, world: &World, rng: &mut Rng) -> Option<Move> {
        let mut total = 0;
        let mut chosen = world
            .moves()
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
pub fn simulate(seed: u64, bug: Option<Bug>) -> Result<World, Failure> {
    let rng = &mut Rng::with_seed(seed);
    let scenario = scenario(rng, bug);
    let mut world = World::new(scenario);
    let (mut moves, mut mood, length) = (Vec::new(), Mood::new(rng), rng.usize(10..400));
    let violation = loop {
        if rng.u8(..24) == 0 {
            mood = Mood::new(rng);
        }
        let random = (moves.len() < length).then(|| mood.choose(&world, rng));
        let Some(next) = random.flatten().or_else(|| world.duty()) else {
            break world.check_rest();
        };
        world.apply(next);
        moves.push(next);
        if world.violation.is_some() {
            break world.violation;
        }
    };
    match violation {
        None => Ok(world),
        Some(violation) => Err(Failure {
            violation,
            scenario,
            moves,
        }),
    }
}
