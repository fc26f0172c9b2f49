//! The options that `run` and `plan` share.

use std::ffi::OsString;
use std::num::{NonZeroU16, NonZeroU32};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::output;
use crate::digest::Digest;
use crate::plan::Request;
use crate::plan::home_owners::{self, ForeignHome};
use crate::plan::profiles::Untrusted;
use crate::policy::Profile;
use crate::policy::host::Endpoint;
use crate::policy::inference::RouteFlag;
use crate::policy::locked::WorkspaceMode;
use crate::policy::network::{Allow, Publish};
use crate::policy::units::{Size, Span};
use crate::state::{Name, State};
use crate::text::{self, OsText};

#[derive(Args, Default)]
pub struct Options {
    /// A profile, merged over `strict`; may repeat
    #[arg(long, value_name = "NAME|FILE")]
    pub profile: Vec<PathBuf>,
    /// The blueprint that profiles and rules come from [default: the built-in one]
    #[arg(long, value_name = "NAME[@REQ]|DIR")]
    pub blueprint: Option<PathBuf>,
    /// The expected digest of the blueprint, or of a profile file; may repeat
    #[arg(long, value_name = "sha256:HEX")]
    pub digest: Vec<Digest>,
    /// Name the sandbox, and keep its home for the next run with this name
    #[arg(long)]
    pub name: Option<Name>,
    /// Use the named home here, though it belongs to another repository
    #[arg(long, requires = "name")]
    pub share_home: bool,
    /// The folder to work in [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// Grant a file or folder, read-only
    #[arg(long, value_name = "PATH")]
    pub read: Vec<PathBuf>,
    /// Grant a file or folder, writable
    #[arg(long, value_name = "PATH")]
    pub write: Vec<PathBuf>,
    /// Pass a variable in, or set it
    #[arg(long, value_name = "KEY[=VALUE]")]
    pub env: Vec<OsString>,
    /// Show a file whose secrets would be hidden, such as .env
    #[arg(long, value_name = "PATH")]
    pub reveal: Vec<PathBuf>,
    /// Allow a host, a wildcard, an address or a CIDR [default ports: 80 and 443]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<Endpoint>,
    /// Lead a port on this machine's loopback to a server inside
    #[arg(long, value_name = "[HOSTPORT:]PORT")]
    pub publish: Vec<Publish>,
    /// Lead localhost:PORT inside to that port on this machine's loopback
    #[arg(long, value_name = "PORT")]
    pub host_port: Vec<NonZeroU16>,
    /// Like --allow-host, and its data does not taint the run
    #[arg(long, value_name = "HOST[:PORT]")]
    pub trust_host: Vec<Endpoint>,
    /// Like --host-port, and its data does not taint the run
    #[arg(long, value_name = "PORT")]
    pub trust_port: Vec<NonZeroU16>,
    /// Send one API's model calls to this server, such as openai=http://127.0.0.1:11434
    #[arg(long, value_name = "API=URL")]
    pub route: Vec<RouteFlag>,
    /// Grant a device, or a folder of them such as /dev/dri
    #[arg(long, value_name = "PATH")]
    pub device: Vec<PathBuf>,
    /// End the command after this long, with status 124
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<Span>,
    /// Limit memory, such as 4GiB
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// Limit processes and threads [default: 4096]
    #[arg(long, value_name = "N")]
    pub max_processes: Option<NonZeroU32>,
    /// Work in a copy of the workspace; `changes` shows and merges what was written
    #[arg(long)]
    pub review: bool,
    /// Take no checkpoint, so that nothing can be undone; for a checkout that you can spare
    #[arg(long)]
    pub no_checkpoint: bool,
    /// Run in the background, and print the sandbox's name
    #[arg(long)]
    pub detach: bool,
    /// Deny at once whatever would need approval
    #[arg(long)]
    pub no_ask: bool,
    /// Exit with 123 if anything was denied
    #[arg(long)]
    pub fail_on_block: bool,
    /// Write what was denied to a file, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Run with no layer at all (Tau mode), for comparison
    #[arg(long)]
    pub unsandboxed: bool,
}

impl Options {
    pub fn into_request(self, command: Vec<OsString>) -> Result<Request> {
        let cwd = std::env::current_dir().context("cannot tell which folder this is")?;
        // On the command line a path starts from the current folder; in a profile, from the workspace.
        let absolute = |paths: Vec<PathBuf>| {
            paths
                .into_iter()
                .map(|path| {
                    if path.starts_with("~") {
                        path
                    } else {
                        cwd.join(path)
                    }
                    .into()
                })
                .collect()
        };
        let mut flags = Profile::default();
        flags.filesystem.read = absolute(self.read);
        flags.filesystem.write = absolute(self.write);
        flags.filesystem.reveal = absolute(self.reveal);
        flags.filesystem.devices = absolute(self.device);
        flags.filesystem.workspace = self.review.then_some(WorkspaceMode::Review);
        flags.filesystem.checkpoint = self.no_checkpoint.then_some(false);
        flags.process.timeout = self.timeout;
        flags.process.memory = self.memory;
        flags.process.max_processes = self.max_processes;
        flags
            .network
            .allow
            .extend(self.allow_host.into_iter().map(Allow::from));
        flags
            .network
            .allow
            .extend(self.host_port.into_iter().map(Allow::host_port));
        let trusted_ports = self.trust_port.into_iter().map(Endpoint::host_port);
        for trusted in self.trust_host.into_iter().chain(trusted_ports) {
            flags.network.allow.push(Allow {
                trusted: true,
                ..trusted.clone().into()
            });
            flags.network.trust.push(trusted);
        }
        flags.network.publish = self.publish;
        for variable in self.env {
            let mut parts = variable.as_bytes().splitn(2, |&byte| byte == b'=');
            let name = String::from_utf8(parts.next().unwrap_or_default().to_vec())
                .context("--env: the name is not UTF-8")?;
            match parts.next() {
                Some(value) => drop(
                    flags
                        .process
                        .env
                        .insert(name, std::ffi::OsStr::from_bytes(value).into()),
                ),
                None => flags.process.pass_env.push(name),
            }
        }
        Ok(Request {
            report: self.report.map(|file| cwd.join(file).into()),
            cwd: cwd.into(),
            blueprint: self.blueprint.map(OsText::from),
            digests: self.digest,
            profiles: self.profile.into_iter().map(OsText::from).collect(),
            flags,
            routes: self.route,
            name: self.name,
            share_home: self.share_home,
            workspace: self.workspace.map(OsText::from),
            unsandboxed: self.unsandboxed,
            detach: self.detach,
            no_ask: self.no_ask,
            fail_on_block: self.fail_on_block,
            command: command.into_iter().map(OsText::from).collect(),
        })
    }
}

/// Tries `work`, and again after each file that the operator, if there is one, reads and trusts, and after
/// they have shared a home.
pub fn asking_for_trust<T>(state: &State, work: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        let error = match work() {
            Ok(done) => return Ok(done),
            Err(error) if output::can_ask() => error,
            Err(error) => return Err(error),
        };
        let is_granted = match (error.downcast_ref(), error.downcast_ref()) {
            (Some(untrusted), _) => ask_to_trust(state, untrusted)?,
            (_, Some(foreign)) => ask_to_share(state, foreign)?,
            (None, None) => false,
        };
        if !is_granted {
            return Err(error);
        }
    }
}

fn ask_to_trust(state: &State, Untrusted(file): &Untrusted) -> Result<bool> {
    let path = text::path(&file.path.real);
    let content = String::from_utf8_lossy(&file.bytes).replace("\r\n", "\n");
    let is_trusted = output::confirm(format_args!(
        "{content}\nnemogate: {path}, above, is where an agent can write. Trust this content?"
    ))?;
    if is_trusted {
        state.trust(&file.path.real, file.digest())?;
    }
    Ok(is_trusted)
}

fn ask_to_share(state: &State, foreign: &ForeignHome) -> Result<bool> {
    let ForeignHome {
        name,
        owner,
        wanted_by,
    } = foreign;
    let is_shared = output::confirm(format_args!(
        "nemogate: the home of {name} belongs to {owner}, and may hold its code, memory and logins. Use it in {wanted_by} too?"
    ))?;
    if is_shared {
        let home = crate::resolve::resolve(&state.home_of(name))?.real;
        home_owners::add(state, name, &home, wanted_by)?;
    }
    Ok(is_shared)
}
