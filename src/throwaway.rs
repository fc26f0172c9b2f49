//! Throwaway namespaces, in which `selftest` and `lab` let real harm happen to canaries.

use std::ffi::CStr;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use caps::CapSet;
use nix::sys::signal::Signal;

use crate::sandbox::paths::open_real;
use crate::sandbox::stage::Stage;
use crate::sandbox::{namespaces, netlink, network};
use crate::supervisor::diagnosis;
use crate::sys::{self, process};
use crate::{exit, text};

/// The inside of the namespaces. The host's files are read-only there, and the network is loopback.
pub struct Throwaway {
    /// Writable, in memory, and gone afterwards.
    pub folder: PathBuf,
    program: PathBuf,
    netlink: OwnedFd,
}

/// Runs `work` as pid 1 of new namespaces, with every capability in them, and gives its status.
/// Whatever it started dies with it. The caller must have one thread.
pub fn run(work: impl FnOnce(&Throwaway) -> Result<u8>) -> Result<u8> {
    let folder =
        nix::unistd::mkdtemp("/tmp/nemogate-XXXXXX").context("cannot make a folder in /tmp")?;
    let outside = namespaces::Outside::observe();
    let status = match Stage::Namespaces.run(|| Ok(process::fork(namespaces::ALL_BUT_NETWORK)?)) {
        Ok(Some(_)) => process::wait_for_any(0)
            .map(|ended| ended.map_or(exit::REFUSED, |(_, status)| exit::of_status(status)))
            .map_err(Into::into),
        Ok(None) => {
            let status = Throwaway::enter(folder, outside)
                .map_err(diagnosis::explain)
                .and_then(|inside| work(&inside));
            std::process::exit(
                status
                    .inspect_err(|error| text::say(format_args!("{error:#}")))
                    .unwrap_or(exit::REFUSED)
                    .into(),
            )
        }
        Err(error) => Err(diagnosis::explain(error)),
    };
    fs::remove_dir(folder)?;
    status
}

impl Throwaway {
    fn enter(folder: PathBuf, outside: namespaces::Outside) -> Result<Self> {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Stage::Identity.run(|| outside.enter())?;
        let netlink = Stage::Network.run(network::create_with_loopback)?;
        let fresh = |kind: &CStr, at: &Path| {
            let mount =
                sys::mount::create(kind, &[], sys::mount::NO_SETUID | sys::mount::NO_DEVICES)?;
            Ok(sys::mount::attach(mount, fs::File::open(at)?)?)
        };
        Stage::Proc.run(|| fresh(c"proc", Path::new("/proc")))?;
        Stage::Mounts.run(|| {
            let proc = sys::mount::copy(fs::File::open("/proc")?)?;
            sys::mount::restrict(fs::File::open("/")?, sys::mount::READ_ONLY, true, None)?;
            sys::mount::attach(proc, fs::File::open("/proc")?)?;
            fresh(c"tmpfs", &folder).and(fresh(c"tmpfs", Path::new("/dev/shm")))
        })?;
        // An ordinary user's programs would otherwise start with none.
        let held = caps::read(None, CapSet::Permitted)?;
        caps::set(None, CapSet::Inheritable, &held).and(caps::set(None, CapSet::Ambient, &held))?;
        Ok(Self {
            folder,
            program: std::env::current_exe()?,
            netlink,
        })
    }

    /// nemogate itself, with this home and nothing of the real environment.
    pub fn nemogate(&self, home: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command
            .env_clear()
            .env("HOME", home)
            .env("PATH", "/usr/bin:/bin")
            .stdin(Stdio::null());
        command
    }

    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Shows `with` at the path of one of the host's files, here only.
    pub fn replace_file(&self, path: &Path, with: &Path) -> Result<()> {
        let replaced = open_real(with)
            .and_then(sys::mount::copy)
            .and_then(|copy| sys::mount::attach(copy, open_real(path)?));
        replaced.with_context(|| format!("cannot replace {}", text::path(path)))
    }

    /// Makes these addresses lead to this namespace's own listeners.
    pub fn claim_addresses(&self, range: ipnet::IpNet) -> Result<()> {
        Ok(netlink::add_route(
            self.netlink.as_fd(),
            range.network(),
            range.prefix_len(),
        )?)
    }
}
