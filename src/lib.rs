//! A Linux sandbox launcher for AI agents. `docs/architecture.md` has the map of these modules.

pub mod digest;
pub mod policy;
pub mod text;
