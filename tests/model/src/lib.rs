//! The real switching state machine at both ends of a simulated connection and pipe.
//!
//! A [`World`] holds everything, and only a [`Move`] changes it. [`search`] tries every order of
//! moves within small bounds, and [`simulate`] follows one long random order. The search needs
//! the [`Imitation`] of a pipe, which it can copy; a simulation can also have the [`Real`] transport.

mod driver;
mod failure;
mod impostor;
mod pipe;
mod planted;
mod program;
mod search;
mod simulation;
mod tape;
mod tcp;
#[cfg(test)]
mod tests;
mod wiring;
mod world;

pub use failure::Failure;
pub use pipe::{Chore, Cut, Imitation, LinkPlan, Pipe, Real};
pub use planted::Bug;
pub use search::search;
pub use simulation::simulate;
pub use world::{Action, Move, Peer, Scenario, Violation, World};
