//! The workspace guard. `docs/workspace.md` has its promises.
//!
//! One [`scan`] describes a folder as a [`snapshot`], and one [`survey`] finds what matters in it.
//! Three things build on those:
//!
//! - a [`checkpoint`] stores the snapshot, for [`diff`], [`undo`] and a [`review`]'s merge;
//! - the private [`layer`] covers what would run on the host, and secrets;
//! - the [`watch`] keeps that layer up to date while a run lives.
//!
//! [`guard`] puts them in order for one run. Whatever the operator asks to be written goes through
//! one [`transaction`]. [`memory`] follows what tainted runs leave for later ones.

mod area;
mod blocks;
mod checkpoint;
pub mod diff;
mod guard;
mod hard_links;
pub mod held;
mod judge;
mod layer;
mod losses;
pub mod memory;
mod merge;
mod named;
pub mod past;
mod patterns;
pub mod release;
mod repositories;
pub mod review;
mod rules;
mod scan;
mod secrets;
mod snapshot;
mod store;
pub mod summary;
mod survey;
pub mod transaction;
pub mod undo;
mod version;
mod watch;

pub use area::{Area, Mode, below};
pub use checkpoint::prune::prune_stores;
pub use guard::{Guard, Launch, finish_after_crash, preview};
pub use rules::Rulebook;
pub use store::Store;
pub use version::Version;
pub use watch::{Watch, WatchFailed};

pub fn check(checkup: &mut crate::state::damage::Checkup) {
    held::check(checkup);
    review::check(checkup);
    transaction::check(checkup);
    checkpoint::check(checkup);
    memory::check(checkup);
}
