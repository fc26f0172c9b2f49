//! Approvals, actions, receipts and the console, through the real binary.

#[path = "../common/mod.rs"]
mod common;
mod operator;
#[path = "../network/own_network.rs"]
mod own_network;
mod queue;
#[allow(dead_code, reason = "the gateway's tests use the rest")]
#[path = "../network/server.rs"]
mod server;
