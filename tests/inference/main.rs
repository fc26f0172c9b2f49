//! Model routes and the rails around them.

mod formats;
mod requests;
