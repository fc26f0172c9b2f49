//! A demonstration that needs no key or network.

pub mod model;
mod speech;
