//! The workspace guard, git inside, review and snapshots, through the real binary.

#[path = "../common/mod.rs"]
mod common;

mod disguises;
mod git;
mod layer;
mod links;
mod live;
mod merge;
mod model;
mod project;
mod recovery;
mod released;
mod review;
mod secrets;
mod snapshots;
mod tracked;
mod undo;
mod worktrees;
