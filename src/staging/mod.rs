//! Reading and writing below a folder that cannot be trusted.
//!
//! Everything here may be pointed at a folder that a sandbox writes, even while it does. Paths are
//! resolved from a descriptor of the root, no link is followed, and only regular files are opened.

pub mod diff;
mod manifest;
mod node;
mod tree;
pub mod upper;
mod write;

pub use manifest::{Limits, Manifest};
pub use node::{Hashing, Node};
pub use tree::{Tree, changed_at};
pub use write::commit_folder;

pub use crate::sys::folder::{Kind, Listing};

#[cfg(test)]
mod tests;
