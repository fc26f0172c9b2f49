//! The workspace guard, git inside, review and snapshots, through the real binary.

#[path = "../common/mod.rs"]
mod common;

mod disguises;
mod git;
mod held;
mod large;
mod live;
mod project;
mod recovery;
mod review;
mod secrets;
mod snapshots;
mod worktrees;
