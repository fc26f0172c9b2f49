//! A Linux sandbox launcher for AI agents. `docs/architecture.md` has the map of these modules.

pub mod actions;
pub mod audit;
pub mod blueprint;
pub mod cli;
pub mod console;
pub mod digest;
pub mod exit;
pub mod gate;
pub mod gateway;
pub mod lab;
pub mod plan;
pub mod policy;
pub mod rails;
pub mod sandbox;
pub mod selftest;
pub mod skills;
pub mod snapshot;
pub mod staging;
pub mod state;
pub mod supervisor;
pub mod sync;
pub mod sys;
pub mod text;
pub mod throwaway;
pub mod wait;
pub mod wire;
