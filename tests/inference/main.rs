//! Model routes and the rails around them.

mod check;
#[path = "../common/mod.rs"]
mod common;
mod denied;
mod formats;
mod guards;
mod homes;
mod obedient;
mod quirks;
mod rails;
mod requests;
mod rig;
mod routes;
