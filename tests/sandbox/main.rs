//! The locked sandbox and its five stages, through the real binary.

mod blueprints;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod control;
mod filesystem;
mod keys;
mod layers;
mod limits;
mod named;
mod plans;
mod profiles;
mod stalls;
mod state_damage;
mod state_pruning;
mod status;
mod terminal;
#[allow(dead_code, reason = "the tests of skills use the rest")]
#[path = "../skills/world.rs"]
mod world;

fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

fn children_of(parent: u32) -> Vec<u32> {
    let all = nemogate::procfs::processes().into_iter();
    all.filter(|process| process.parent.as_raw() as u32 == parent)
        .map(|process| process.pid.as_raw() as u32)
        .collect()
}
