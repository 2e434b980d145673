use crate::Violation::*;
use crate::{Bug, Imitation, LinkPlan, Peer, Pipe, Real, Scenario, Violation, search, simulate};

const OTHER_HOST: Peer = Peer::OtherHost { is_wary: false };
const WARY: Peer = Peer::OtherHost { is_wary: true };

/// From the moment when both ends have the pipe.
fn switching(peer: Peer, bytes: [u8; 2], upsets: u8, pauses: u8) -> Scenario {
    Scenario {
        peer,
        bytes,
        window: 2,
        is_tight: false,
        starts_parked: false,
        is_one_way: false,
        starts_live: false,
        upsets,
        pauses,
        lies: 3,
        link: LinkPlan::default(),
        bug: None,
    }
}

fn live(peer: Peer, bytes: [u8; 2], upsets: u8, pauses: u8) -> Scenario {
    Scenario {
        starts_live: true,
        ..switching(peer, bytes, upsets, pauses)
    }
}

fn tight(scenario: Scenario) -> Scenario {
    Scenario {
        is_tight: true,
        ..scenario
    }
}

fn assert_sound(scenarios: impl IntoIterator<Item = Scenario>) {
    for scenario in scenarios {
        let states = search(scenario).unwrap();
        println!("{states} states in {scenario:?}");
        assert!(states > 1000, "the search ended too soon");
    }
}

#[test]
fn every_order_is_sound_on_shared_memory() {
    assert_sound([
        switching(Peer::SameHost, [2, 0], 2, 0),
        switching(Peer::SameHost, [1, 0], 2, 1),
        live(Peer::SameHost, [1, 0], 3, 1),
        live(Peer::SameHost, [1, 1], 2, 0),
        tight(live(Peer::SameHost, [2, 0], 3, 0)),
    ]);
}

#[test]
fn every_order_is_sound_across_hosts() {
    assert_sound([
        switching(OTHER_HOST, [1, 0], 1, 0),
        switching(WARY, [0, 1], 1, 0),
        live(OTHER_HOST, [1, 0], 1, 1),
        tight(live(OTHER_HOST, [2, 0], 2, 0)),
    ]);
}

#[test]
fn an_impostor_gets_no_byte_and_gives_none() {
    assert_sound([
        switching(Peer::Impostor { is_wary: false }, [1, 0], 1, 0),
        switching(Peer::Impostor { is_wary: true }, [0, 1], 1, 0),
    ]);
}

#[test]
#[ignore = "long: tens of millions of states"]
fn every_order_is_sound_at_larger_bounds() {
    assert_sound([
        switching(Peer::SameHost, [1, 1], 2, 1),
        live(Peer::SameHost, [2, 0], 3, 2),
        switching(OTHER_HOST, [1, 0], 2, 0),
        switching(OTHER_HOST, [1, 0], 1, 1),
        live(OTHER_HOST, [1, 0], 3, 0),
        live(OTHER_HOST, [1, 0], 2, 1),
        live(OTHER_HOST, [1, 1], 2, 0),
    ]);
}

/// `SDPX_SEED` replays one schedule.
fn run_schedules<P: Pipe>(count: u64) {
    let run = |seed| {
        // Printing a history replays it, which may panic, and must not do so inside a panic.
        let outcome = std::panic::catch_unwind(|| match simulate::<P>(seed, None) {
            Ok(world) => world.bytes_read(),
            Err(failure) => std::panic::panic_any(format!("{failure:?}")),
        });
        outcome.unwrap_or_else(|_| panic!("replay with SDPX_SEED={seed}"))
    };
    if let Ok(seed) = std::env::var("SDPX_SEED") {
        run(seed.parse().expect("SDPX_SEED is a number"));
        return;
    }
    let (mut from_pipe, mut in_all) = (0, 0);
    for seed in 0..count {
        let [fast, all] = run(seed).map(u64::from);
        (from_pipe, in_all) = (from_pipe + fast, in_all + all);
    }
    println!("{count} schedules read {in_all} bytes, {from_pipe} of them from a pipe");
    assert!(from_pipe > count && in_all - from_pipe > count);
}

#[test]
fn seeded_schedules_are_sound() {
    run_schedules::<Imitation>(50_000);
}

#[test]
#[ignore = "long: a million schedules"]
fn a_million_schedules_are_sound() {
    run_schedules::<Imitation>(1_000_000);
}

#[test]
fn seeded_schedules_over_verbs_are_sound() {
    run_schedules::<Real>(5000);
}

#[test]
#[ignore = "long: a million schedules"]
fn a_million_schedules_over_verbs_are_sound() {
    run_schedules::<Real>(1_000_000);
}

/// Each bug, a scenario small enough to search, and what the search finds first.
fn planted() -> [(Bug, Scenario, Violation); 8] {
    let shared = live(Peer::SameHost, [2, 0], 1, 0);
    let across = live(OTHER_HOST, [2, 0], 2, 0);
    let impostor = switching(Peer::Impostor { is_wary: false }, [1, 0], 0, 0);
    let dying = live(Peer::SameHost, [2, 0], 2, 0);
    [
        (Bug::ReplaySkipsAByte, shared, ReaderStarved),
        (Bug::TailNotFrozen, shared, NeedlessReset),
        (Bug::RepeatsNotSkipped, across, WrongByte),
        (
            Bug::FrameNotStripped,
            switching(OTHER_HOST, [1, 0], 0, 0),
            NeedlessReset,
        ),
        (Bug::ReplayNotAwaited, shared, InputWithdrawn),
        (Bug::NoGuard, tight(dying), FalseEndOfFile),
        (Bug::ReleaseBeforeProof, impostor, ImpostorTookPart),
        (
            Bug::DoneNotPublished,
            live(OTHER_HOST, [0, 0], 1, 0),
            ReturnStuck,
        ),
    ]
}

#[test]
fn the_search_catches_planted_bugs() {
    for (bug, mut scenario, violation) in planted() {
        scenario.bug = Some(bug);
        let found = search(scenario).err().map(|failure| failure.violation);
        assert_eq!(found, Some(violation), "{bug:?}");
    }
}

fn assert_caught_and_replayed<P: Pipe>(bugs: impl IntoIterator<Item = Bug>) {
    for bug in bugs {
        let fail = |seed| simulate::<P>(seed, Some(bug)).err();
        let (seed, failure) = (0..50_000)
            .find_map(|seed| Some((seed, fail(seed)?)))
            .unwrap_or_else(|| panic!("{bug:?} went unnoticed"));
        println!("{bug:?}: {:?} with seed {seed}", failure.violation);
        assert_eq!(fail(seed).map(|again| again.moves), Some(failure.moves));
    }
}

#[test]
fn the_simulation_catches_planted_bugs_and_a_seed_replays_each() {
    assert_caught_and_replayed::<Imitation>(planted().map(|(bug, ..)| bug));
}

#[test]
fn the_simulation_over_verbs_catches_planted_bugs_and_a_seed_replays_each() {
    let bugs = planted().map(|(bug, ..)| bug).into_iter();
    assert_caught_and_replayed::<Real>(bugs.chain([Bug::WriteNotAnnounced]));
}
