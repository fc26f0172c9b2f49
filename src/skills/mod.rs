//! The skill store: an agent proposes, and the parent decides what persists. See `docs/skills.md`.

pub mod activations;
mod check;
mod commit;
pub mod content;
mod decided;
pub mod header;
pub mod ledger;
pub mod listing;
mod repair;
pub mod rulings;
mod search;
pub mod staged;
mod store;
mod view;

pub use check::rail_of;
pub use commit::Author;
pub use decided::Decided;
pub use repair::{check_stores, proposing_runs};
pub use store::Store;
