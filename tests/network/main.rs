//! The gateway, through the real binary, against servers on loopback or in a namespace of the test's own.

mod allowlist;
mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod credentials;
mod fixture;
mod inspection;
mod internet;
mod live;
mod log;
mod own_network;
mod process;
mod profiles;
mod push;
mod server;
mod taint;
