//! `policy`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Subcommand;

use super::output::print;
use crate::policy::host::Endpoint;
use crate::policy::network::{Edit, Publish};
use crate::state::{Name, State};
use crate::supervisor::control::{self, Request};
use crate::supervisor::reload::{Change, Changed};

#[derive(Subcommand)]
pub enum Policy {
    /// Read the sandbox's profiles again
    Reload { name: Name },
    /// Allow a host until the run ends
    Allow {
        name: Name,
        #[arg(value_name = "HOST[:PORT]")]
        host: Endpoint,
    },
    /// Deny a host until the run ends, whichever rule allows it, and close its connections
    Revoke {
        name: Name,
        #[arg(value_name = "HOST[:PORT]")]
        host: Endpoint,
    },
    /// Lead a port on this machine's loopback to a server inside
    Publish {
        name: Name,
        #[arg(value_name = "[HOSTPORT:]PORT")]
        port: Publish,
    },
}

impl Policy {
    pub fn run(self, state: &State) -> Result<()> {
        let (done, name, change) = match self {
            Self::Reload { name } => ("reloaded".into(), name, Change::Reload),
            Self::Allow { name, host } => (
                format!("allowed {host}"),
                name,
                Change::Edit(Edit::Allow(host)),
            ),
            Self::Revoke { name, host } => (
                format!("revoked {host}"),
                name,
                Change::Edit(Edit::Revoke(host)),
            ),
            Self::Publish { name, port } => (
                format!("127.0.0.1:{} leads to port {}", port.outside, port.inside),
                name,
                Change::Edit(Edit::Publish(port)),
            ),
        };
        let is_reload = matches!(change, Change::Reload);
        let changed = control::ask(
            state,
            &name,
            &Request::Policy(change),
            Duration::from_secs(30),
        );
        let Changed {
            digest,
            closed,
            edits,
        } = changed.with_context(|| format!("cannot change the policy of {name}"))?;
        let closed = match closed {
            0 => String::new(),
            1 => "; closed 1 connection".into(),
            many => format!("; closed {many} connections"),
        };
        print(format_args!(
            "{name}: {done}{closed}; its policy is {digest}"
        ))?;
        if is_reload && !edits.is_empty() {
            print(format_args!(
                "  still in force: {}",
                edits
                    .iter()
                    .map(Edit::to_string)
                    .collect::<Vec<_>>()
                    .join(", ")
            ))?;
        }
        Ok(())
    }
}
