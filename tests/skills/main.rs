//! The skill store, other lasting instructions, and the lab.

mod bad_input;
#[path = "../common/mod.rs"]
mod common;
mod gate;
mod instructions;
mod lab;
mod operator;
mod races;
mod repositories;
mod taint_clear;
mod world;
