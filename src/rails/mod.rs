//! The checks around a model, as pure functions: on what it is told (input), what it says (dialog),
//! what it does (action) and what it keeps (memory). They only ever tighten. See `docs/rails.md`.

mod action;
mod commands;
mod detect;
mod dialog;
mod disguise;
mod effects;
mod input;
mod memory;
mod rules;
mod secrets;
mod shell;
mod sieve;

pub use action::{ActionRail, Surroundings};
pub use dialog::{DialogRail, Recent};
pub use effects::Use;
pub use input::{Finding, InputRail, Provenance, withhold};
pub use memory::MemoryRail;
pub use rules::Rules;
pub use secrets::{Secrets, secret_values};

#[cfg(test)]
mod tests;
