//! Model routes and the rails around them.

mod check;
#[path = "../common/mod.rs"]
mod common;
mod formats;
mod homes;
mod obedient;
mod rails;
mod requests;
mod rig;
mod routes;
