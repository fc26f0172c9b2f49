//! Changes held for a person, and the file handling behind them.
//!
//! Everything here may be pointed at a folder that a sandbox writes, even while it does. Paths are
//! resolved from a descriptor of the root, no link is followed, and only regular files are opened.

mod apply;
pub mod diff;
mod held;
mod manifest;
mod node;
mod tree;
pub mod upper;
mod walk;
mod write;

pub use apply::{Applied, Outcome, apply};
pub use held::{Change, Held};
pub use manifest::{Limits, Manifest};
pub use node::{Hashing, Node};
pub use tree::{Tree, changed_at};
pub use walk::walk;
pub use write::commit_folder;

pub use crate::sys::folder::{Kind, Listing};

#[cfg(test)]
mod tests;
