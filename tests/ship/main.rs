//! Moving in and installing: `profile import`, help, completions, the manual page and the schema.

#[path = "../common/mod.rs"]
mod common;
mod help;
mod import;
mod job;
mod schema;
#[path = "../network/server.rs"]
#[allow(dead_code, reason = "these tests use a part of it")]
mod server;
