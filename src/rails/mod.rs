//! The checks around a model, as pure functions: on what it is told (input), what it says (dialog),
//! what it does (action) and what it keeps (memory). They only ever tighten. See `docs/rails.md`.

mod action;
mod blocks;
mod commands;
mod detect;
mod dialog;
mod disguise;
mod effects;
mod evidence;
mod input;
mod letters;
mod memory;
mod phrase;
mod rules;
mod secrets;
mod settings;
mod shell;
mod sieve;
mod steps;
mod tools;
mod wording;

pub use action::{ActionRail, Judgement, Surroundings};
pub use dialog::{DialogRail, Recent};
pub use effects::Use;
pub use input::{Effect, Finding, InputRail, withhold};
pub use memory::MemoryRail;
pub use rules::Rules;
pub use secrets::Secrets;
pub use settings::secret_values;

#[cfg(test)]
mod action_tests;
#[cfg(test)]
mod tests;
