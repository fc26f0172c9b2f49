//! Landlock over the root: a second, independent judge of every path.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope, make_bitflags,
};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, open};
use nix::sys::stat::{Mode, SFlag};
use serde::{Deserialize, Serialize};

use super::message::Streams;
use super::paths::kind_of;
use super::root::UNREADABLE;
use super::step::{Access, Action, Step};
use crate::sys;
use crate::text::OsText;

/// Version 1 forbids every rename across folders, which compilers need.
pub const OLDEST_ABI: u32 = 2;

/// Rights of later kernels: the version that has each, and what stands in for it before that.
pub const LATER_RIGHTS: [(u32, &str, &str); 4] = [
    (3, "truncate", "read-only mounts refuse it"),
    (5, "device ioctl", "only the granted devices exist inside"),
    (
        6,
        "signal and abstract socket scopes",
        "the pid and network namespaces keep both apart",
    ),
    (
        9,
        "connect to a unix socket",
        "no default grant holds a daemon's socket, but one inside a granted folder is reachable",
    ),
];

/// Where root's private files are looked for when a mount cannot hide that root owns them.
pub const SEARCHED_FOR_PRIVATE_FILES: [&str; 5] =
    ["/etc", "/opt", "/sys", "/usr/etc", "/usr/local/etc"];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Rights {
    Read,
    /// Reading what every user may read.
    Public,
    Write,
    Device,
}

/// `unmapped` are the steps that still show root as the owner of root's files.
pub fn rules_for(steps: &[Step], unmapped: &[OsText]) -> Vec<(OsText, Rights)> {
    let rights = |step: &Step| match &step.action {
        Action::Link { .. }
        | Action::Seed(_)
        | Action::Scaffold
        | Action::Pin {
            access: Access::Read,
        } => None,
        _ if unmapped.contains(&step.path) => Some(Rights::Public),
        // The folder above has a rule already, unless it is one of those.
        Action::Empty | Action::File(_) if step.covers && unmapped.is_empty() => None,
        Action::Device | Action::Terminals => Some(Rights::Device),
        action if action.access() == Access::Write => Some(Rights::Write),
        _ => Some(Rights::Read),
    };
    steps
        .iter()
        .filter_map(|step| Some((step.path.clone(), rights(step)?)))
        .collect()
}

/// Restricts this process and its children, and gives the version in force.
pub fn restrict(rules: &[(OsText, Rights)], stdio: &Streams) -> Result<u32> {
    let mut domain = Domain::newest()?;
    domain.allow(&open_mount(Path::new("/"))?, AccessFs::ReadDir.into())?;
    for (path, rights) in rules {
        domain
            .allow_path(path, *rights)
            .with_context(|| format!("for {path}"))?;
    }
    for stream in stdio {
        domain.allow_reopening(stream)?;
    }
    let Domain {
        ruleset, version, ..
    } = domain;
    ensure!(
        ruleset.restrict_self()?.ruleset == RulesetStatus::FullyEnforced,
        "the kernel enforces only part of it"
    );
    ensure!(
        std::fs::File::open(UNREADABLE).is_err(),
        "the kernel does not enforce it"
    );
    // On WSL2 the kernel denies even what a rule allows, if it is on a Windows drive.
    for (path, _) in rules.iter().filter(|(path, rights)| {
        matches!(rights, Rights::Write) && path.starts_with("/mnt") && path.is_dir()
    }) {
        std::fs::read_dir(path).with_context(|| format!("it denies {path}, which is granted"))?;
    }
    Ok(version)
}

/// Leaves this process no path at all.
pub fn deny_everything() -> Result<()> {
    let status = Domain::newest()?.ruleset.restrict_self()?;
    ensure!(
        status.ruleset == RulesetStatus::FullyEnforced && std::fs::read_dir("/").is_err(),
        "the kernel does not enforce Landlock"
    );
    Ok(())
}

/// The filter may refuse `openat2` by now. A link on the way could lead only within the new root.
fn open_mount(path: &Path) -> nix::Result<OwnedFd> {
    open(
        path,
        OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC,
        Mode::empty(),
    )
}

struct Domain {
    ruleset: RulesetCreated,
    version: u32,
    abi: ABI,
}

impl Domain {
    fn newest() -> Result<Self> {
        let offered = sys::fd::landlock_abi()?;
        ensure!(
            offered >= OLDEST_ABI,
            "this kernel has version {offered}, and version {OLDEST_ABI} is needed"
        );
        match Self::new(offered) {
            // RHEL 9.7 reports version 6, and has the rights of version 5.
            Err(_) if offered == 6 => Self::new(5),
            domain => domain,
        }
    }

    /// Handles every filesystem right and scope. The port rights are left out: loopback must work
    /// on any port, and the network namespace has nothing else but the gateway.
    fn new(version: u32) -> Result<Self> {
        let abi = ABI::from(version as i32);
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(abi))?;
        if !Scope::from_all(abi).is_empty() {
            ruleset = ruleset.scope(Scope::from_all(abi))?;
        }
        Ok(Self {
            ruleset: ruleset.create()?,
            version,
            abi,
        })
    }

    fn allow(&mut self, file: &impl AsFd, rights: BitFlags<AccessFs>) -> Result<()> {
        let possible = if kind_of(file)? == SFlag::S_IFDIR {
            AccessFs::from_all(self.abi)
        } else {
            AccessFs::from_file(self.abi)
        };
        (&mut self.ruleset).add_rule(PathBeneath::new(file.as_fd(), rights & possible))?;
        Ok(())
    }

    fn allow_path(&mut self, path: &Path, rights: Rights) -> Result<()> {
        let file = match open_mount(path) {
            Err(Errno::ENOENT) => return Ok(()),
            opened => opened?,
        };
        let rights = match rights {
            Rights::Public if !self.allow_public_parts(path)? => return Ok(()),
            Rights::Read | Rights::Public => AccessFs::from_read(self.abi),
            Rights::Device => {
                make_bitflags!(AccessFs::{ReadDir | ReadFile | WriteFile | Truncate | IoctlDev})
            }
            // A host's socket is reachable only if it is granted by name. The sandbox's own always are.
            Rights::Write if kind_of(&file)? == SFlag::S_IFSOCK => AccessFs::from_all(self.abi),
            Rights::Write => {
                AccessFs::from_all(self.abi)
                    & !make_bitflags!(AccessFs::{MakeChar | MakeBlock | IoctlDev | ResolveUnix})
            }
        };
        self.allow(&file, rights)
    }

    /// Tells whether all of `path` is public. If it is not, allows each largest part that is.
    fn allow_public_parts(&mut self, path: &Path) -> Result<bool> {
        let Ok(found) = path.symlink_metadata() else {
            return Ok(false);
        };
        let needed = if found.is_dir() { 0o005 } else { 0o004 };
        if found.mode() & needed != needed {
            return Ok(false);
        }
        let is_searched = |tree: &&str| path.starts_with(tree) || Path::new(tree).starts_with(path);
        if !found.is_dir() || !SEARCHED_FOR_PRIVATE_FILES.iter().any(is_searched) {
            return Ok(true);
        }
        // A private file that the host adds right under /etc later must not fall under a rule.
        let mut is_whole = path != Path::new("/etc");
        let mut public = Vec::new();
        for entry in std::fs::read_dir(path).into_iter().flatten().flatten() {
            if entry.file_type()?.is_symlink() {
                continue;
            }
            match self.allow_public_parts(&entry.path())? {
                true => public.push(entry.path()),
                false => is_whole = false,
            }
        }
        if !is_whole {
            for part in &public {
                self.allow_path(part, Rights::Read)?;
            }
        }
        Ok(is_whole)
    }

    /// `/dev/stdout` opens the redirected file anew, so that one file gets the rights it was opened with.
    fn allow_reopening(&mut self, stream: &impl AsFd) -> Result<()> {
        let rights =
            match OFlag::from_bits_retain(fcntl(stream, FcntlArg::F_GETFL)?) & OFlag::O_ACCMODE {
                OFlag::O_RDONLY => AccessFs::ReadFile.into(),
                OFlag::O_WRONLY => AccessFs::WriteFile | AccessFs::Truncate,
                _ => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate,
            };
        if matches!(kind_of(stream)?, SFlag::S_IFREG | SFlag::S_IFIFO) {
            // Pipes and memory files take no rule and need none, so a refusal here only grants less.
            let _ = self.allow(stream, rights);
        }
        Ok(())
    }
}
