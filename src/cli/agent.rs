//! `agent`: the client for actions, inside a sandbox.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use super::output::{print_json, print_signed};
use super::receipt::read_exported;
use crate::actions::{Call, client, mcp};
use crate::policy::actions::Params;

/// A denial, or an outcome other than success.
const NOT_DONE: u8 = 1;

#[derive(Subcommand)]
#[command(after_help = "Example:
  id=$(nemogate agent propose publish file=app.tar | jq -r .id)
  nemogate agent execute $id

Each prints JSON, and exits with 1 for a denial or for any outcome but \"succeeded\".")]
pub enum Agent {
    /// List the actions that can be proposed
    #[command(alias = "list")]
    Catalog {
        /// It prints JSON with or without this
        #[arg(long, hide = true)]
        json: bool,
    },
    /// Describe one action, and what policy says of it now
    Explain { name: String },
    /// Tell what a proposal would be told, without making it
    Simulate(Request),
    /// Propose an action, and print its id and the decision
    Propose {
        #[command(flatten)]
        request: Request,
        /// With the same key, the same request acts once, in this run or any other
        #[arg(long, value_name = "K")]
        idempotency_key: Option<String>,
    },
    /// Carry out a proposal once it is approved, and print its receipt
    Execute {
        id: String,
        /// Exit at once if nobody has answered yet
        #[arg(long)]
        no_wait: bool,
    },
    /// Check a receipt that `execute` printed
    Verify {
        /// [default: standard input]
        file: Option<PathBuf>,
    },
    /// Serve all of these as MCP tools, on standard input and output
    Mcp,
}

#[derive(Args)]
pub struct Request {
    name: String,
    #[arg(value_name = "KEY=VALUE")]
    params: Vec<String>,
}

impl Request {
    fn params(&self) -> Result<Params> {
        let mut params = Params::new();
        for pair in &self.params {
            let (key, value) = pair
                .split_once('=')
                .with_context(|| format!("{pair:?} is not KEY=VALUE"))?;
            ensure!(
                params.insert(key.into(), value.into()).is_none(),
                "the parameter {key:?} is given twice"
            );
        }
        Ok(params)
    }
}

impl Agent {
    pub fn run(self) -> Result<u8> {
        let runtime = client::runtime()?;
        let call = match self {
            Self::Catalog { .. } => Call::List {},
            Self::Explain { name } => Call::Explain { action: name },
            Self::Simulate(request) => Call::Simulate {
                params: request.params()?,
                action: request.name,
            },
            Self::Propose {
                request,
                idempotency_key,
            } => Call::Propose {
                params: request.params()?,
                action: request.name,
                idempotency_key,
            },
            Self::Execute { id, no_wait } => Call::Execute { id, no_wait },
            Self::Verify { file } => Call::VerifyReceipt {
                receipt: String::from_utf8(read_exported(file.as_deref())?)?,
            },
            Self::Mcp => return runtime.block_on(mcp::serve()).map(|()| 0),
        };
        let reply = runtime.block_on(client::send(&call))?;
        let is_receipt = reply.json.get("sig").is_some();
        if is_receipt {
            print_signed(&reply.text)
        } else {
            print_json(&reply.json)
        }?;
        let still_waits = matches!(call, Call::Execute { .. }) && !is_receipt;
        Ok(if reply.is_good() && !still_waits {
            0
        } else {
            NOT_DONE
        })
    }
}
