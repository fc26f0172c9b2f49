//! The console: one page on loopback that shows every run of this user, and answers their requests.
//!
//! A panel is a [`Panel`] here and a script in `page/`. To add one, list it in [`panels`].

mod activity;
mod queue;
mod receipts;
mod sandboxes;
mod server;
mod skills;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::state::State;
pub use server::Console;

trait Panel: Send {
    /// The name that its script gives to `panel()`.
    fn name(&self) -> &'static str;

    fn script(&self) -> &'static str;

    /// What its script draws. This is asked several times a second, and sent only when it changes.
    fn view(&mut self, state: &State) -> Result<Value>;

    /// Does what its script asked for with `act()`.
    fn act(&mut self, _state: &State, _request: Value) -> Result<Value> {
        bail!("this panel only shows")
    }
}

/// In the order in which they appear in their columns.
fn panels() -> Vec<Box<dyn Panel>> {
    vec![
        Box::<queue::Queue>::default(),
        Box::<activity::Activity>::default(),
        Box::<sandboxes::Sandboxes>::default(),
        Box::<skills::Skills>::default(),
        Box::<receipts::Receipts>::default(),
    ]
}
