//! `console`.

use anyhow::Result;
use clap::Args;

use super::output::print;
use crate::state::State;
use crate::{console, text};

#[derive(Args)]
pub struct Console {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,
}

impl Console {
    pub fn run(self, state: &State) -> Result<()> {
        let console = console::Console::open(state.clone(), self.port.unwrap_or(0))?;
        print(console.url())?;
        text::say(
            "open that in a browser. Whoever has it can approve requests, until Ctrl-C ends this",
        );
        console.serve()
    }
}
