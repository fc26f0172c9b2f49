//! Approvals, actions, receipts and the console, through the real binary.

mod catalog;
#[path = "../common/mod.rs"]
mod common;
mod console;
mod examples;
mod grants;
mod mcp;
mod once;
mod operator;
mod outcomes;
#[path = "../network/own_network.rs"]
mod own_network;
mod publisher;
mod queue;
#[allow(dead_code, reason = "the gateway's tests use the rest")]
#[path = "../network/server.rs"]
mod server;
