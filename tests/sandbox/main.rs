//! The locked sandbox and its five stages, through the real binary.

mod blueprints;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod filesystem;
mod layers;
mod limits;
mod named;
mod plans;
mod profiles;
mod status;
mod terminal;

fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}
