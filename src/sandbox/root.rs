//! Builds a root from a plan's steps, and leaves the host's.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::mount::{MntFlags, umount2};
use nix::sys::stat::SFlag;
use nix::unistd::{UnlinkatFlags, fchdir, pivot_root, symlinkat, unlinkat};

use super::contents::{open_part, write_text};
use super::message::{Build, SharedFolders};
use super::overlay;
use super::owners::Mapped;
use super::paths::{
    attributes_for, copy_with, kind_of, make_file, make_folder, make_or_displace, make_way,
    open_in, open_real,
};
use super::stage::Stage;
use super::step::{Access, Action, Content, Step, Store};
use crate::channel::Descriptor;
use crate::sys::mount::{self, NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY};

/// What covers are made from. It stays in the root, so that init can mount them again.
pub const PARTS: &str = "/run/nemogate/parts";
/// Anyone could read this file but for Landlock, which is how the starter checks it.
pub const UNREADABLE: &str = "/run/nemogate/parts/no-rule";

/// The new root while the host's is still in view.
pub struct Root {
    /// Read-only once it is built.
    frame: OwnedFd,
    parts: Descriptor,
    /// Holds every private folder, so that one size limit covers them all.
    private: Descriptor,
    proc: OwnedFd,
    terminals: OwnedFd,
    scaffolds: Vec<OwnedFd>,
    /// The folder of the last step, which is often that of the next.
    last_parent: Option<(PathBuf, OwnedFd)>,
}

/// The mount for a step that covers `target` with one of the `parts`, or with itself.
pub fn cover(
    parts: impl AsFd,
    index: usize,
    action: &Action,
    target: &OwnedFd,
) -> nix::Result<OwnedFd> {
    let part = match action {
        Action::Empty | Action::File(_) if kind_of(target)? == SFlag::S_IFDIR => {
            "empty-folder".into()
        }
        Action::Empty => "empty-file".into(),
        Action::File(_) => index.to_string(),
        Action::Pin { access } => return copy_with(target, attributes_for(*access)),
        _ => return copy_with(target, attributes_for(Access::Read)),
    };
    copy_with(open_in(parts, part)?, attributes_for(Access::Read))
}

impl Root {
    /// Does all that needs no plan.
    pub fn prepare() -> Result<Self> {
        let host = open_real(Path::new("/"))?;
        mount::restrict(&host, 0, true, None).context("detaching from the host's mounts")?;
        let tmpfs = |options| mount::create(c"tmpfs", options, NO_SETUID | NO_DEVICES);
        // Large pages, where the kernel has them, halve the time that the lists of roots take to write.
        let options = [(c"mode", "755"), (c"huge", "within_size")];
        let frame = tmpfs(&options[..])
            .or_else(|_| tmpfs(&options[..1]))
            .context("mounting a tmpfs")?;
        // Paths still start from the host's root, which is underneath.
        mount::attach(&frame, &host)?;
        // Processes that the command could not trace are not listed, init among them.
        let proc = Stage::Proc.run(|| {
            Ok(mount::create(
                c"proc",
                &[(c"hidepid", "ptraceable")],
                NO_SETUID | NO_DEVICES | NO_EXEC,
            )?)
        })?;
        let terminals = mount::create(
            c"devpts",
            &[(c"ptmxmode", "666"), (c"mode", "620"), (c"max", "256")],
            NO_SETUID | NO_EXEC,
        )?;
        let private = mount::create(
            c"tmpfs",
            &[(c"mode", "700"), (c"size", "50%")],
            NO_SETUID | NO_DEVICES,
        )?;
        // Older kernels copy only from an attached mount. This place goes away with the host's root.
        mount::attach(&private, open_real(Path::new("/proc/sys"))?)?;
        let parts = make_way(&frame, Path::new(PARTS))?;
        make_folder(&parts, "empty-folder", 0o555)?;
        for file in ["empty-file", "no-rule"] {
            make_file(&parts, file, 0o444)?;
        }
        Ok(Self {
            frame,
            parts: parts.into(),
            private: private.into(),
            proc,
            terminals,
            scaffolds: Vec::new(),
            last_parent: None,
        })
    }

    /// The sandbox's `/proc`, which is writable until it is mounted.
    pub fn proc(&self) -> &OwnedFd {
        &self.proc
    }

    pub fn shared_folders(&self) -> SharedFolders {
        SharedFolders {
            parts: self.parts.clone(),
            private: self.private.clone(),
        }
    }

    /// Carries out every step.
    pub fn fill(&mut self, build: &Build, mapped: &mut Mapped) -> Result<()> {
        if let Some(size) = build.tmp_size {
            // Empty files take memory too.
            let files = (size / 4096).max(1024);
            mount::reconfigure(
                &self.private,
                &[
                    (c"size", &size.to_string()),
                    (c"nr_inodes", &files.to_string()),
                ],
            )
            .context("limiting /tmp")?;
        }
        for (index, step) in build.steps.iter().enumerate() {
            let ready = mapped.take(index, step)?;
            self.apply(index, step, ready)
                .with_context(|| format!("at {}", step.path))?;
        }
        Ok(())
    }

    /// Makes read-only whatever was writable only to be built.
    pub fn seal(self) -> Result<()> {
        for folder in self.scaffolds.iter().chain([&self.frame]) {
            mount::restrict(folder, READ_ONLY, false, None)?;
        }
        Ok(())
    }

    /// Makes it the root of every process inside. The host's stays attached until [`Self::detach_old_root`].
    pub fn enter(&self) -> Result<()> {
        fchdir(&self.frame)?;
        Ok(pivot_root(".", ".")?)
    }

    pub fn detach_old_root(&self) -> Result<()> {
        Ok(umount2(".", MntFlags::MNT_DETACH)?)
    }

    fn apply(&mut self, index: usize, step: &Step, ready: Option<OwnedFd>) -> Result<()> {
        let part = index.to_string();
        let mount = match &step.action {
            Action::Bind { source, access, .. } => {
                ready.map_or_else(|| bind(source, attributes_for(*access)), Ok)?
            }
            Action::Home { source } | Action::Layer { source } => {
                bind(source, attributes_for(Access::Write))?
            }
            // Read-only stops root from changing the node, and not from using the device.
            Action::Device => bind(&step.path, NO_SETUID | NO_EXEC | READ_ONLY)?,
            Action::Private if *step.path == *Path::new("/tmp") => {
                mount::copy(make_folder(&self.private, part, 0o1777)?)?
            }
            Action::Private => mount::copy(make_folder(&self.private, part, 0o700)?)?,
            Action::Scaffold => {
                let scaffold = mount::copy(make_folder(&self.parts, part, 0o755)?)?;
                self.scaffolds.push(scaffold.try_clone()?);
                scaffold
            }
            Action::Overlay { lower, store } => self.overlay(lower, store, &part)?,
            Action::Review { .. } => bail!("its copy was not made"),
            Action::Cache { lower, store } => self
                .overlay(lower, store, &part)
                .or_else(|_| self.overlay(lower, &Store::Memory, &part))
                .or_else(|_| bind(lower, attributes_for(Access::Read)))?,
            Action::Processes => {
                // Root could otherwise write under /proc/sys, and change modes there for the whole host.
                mount::restrict(&self.proc, READ_ONLY, false, None)?;
                self.proc.try_clone()?
            }
            Action::Terminals => self.terminals.try_clone()?,
            Action::Seed(content) => return self.seed(step, content),
            Action::Link { target } => return self.link(step, target),
            Action::File(_) | Action::Empty | Action::Pin { .. } => {
                match &step.action {
                    Action::File(text @ Content::Text(_)) => {
                        write_text(open_part(self.parts.as_fd(), index)?, text)?
                    }
                    Action::File(_) => drop(open_part(self.parts.as_fd(), index)?),
                    _ => {}
                }
                let target = self.target(step, !matches!(step.action, Action::File(_)))?;
                return Ok(mount::attach(
                    cover(&self.parts, index, &step.action, &target)?,
                    target,
                )?);
            }
        };
        let kind = kind_of(&mount)?;
        ensure!(
            kind != SFlag::S_IFLNK,
            "it has become a symlink since it was planned"
        );
        let target = self.target(step, kind == SFlag::S_IFDIR)?;
        Ok(mount::attach(mount, target)?)
    }

    fn overlay(&self, lower: &Path, store: &Store, part: &str) -> Result<OwnedFd> {
        let folder = match store {
            Store::Memory => make_folder(&self.private, part, 0o700)?,
            Store::Folder(folder) | Store::Once(folder) => overlay::claim_store(folder)?,
        };
        overlay::create(&open_real(lower)?, &folder, matches!(store, Store::Once(_)))
    }

    /// What a step is mounted on. It is made if need be, but never in one of the host's folders.
    fn target(&mut self, step: &Step, is_folder: bool) -> Result<OwnedFd> {
        if step.covers {
            self.last_parent = None;
            return Ok(open_in(&self.frame, &step.path)?);
        }
        let (parent, name) = self.parent_of(step)?;
        let make = || match is_folder {
            true => make_folder(parent, name, 0o755),
            false => match make_file(parent, name, 0o444) {
                Err(Errno::EEXIST) if kind_of(open_in(parent, name)?)? == SFlag::S_IFDIR => {
                    Err(Errno::ENOTDIR)
                }
                Err(Errno::EEXIST) => open_in(parent, name),
                made => made.map(OwnedFd::from),
            },
        };
        Ok(make_or_displace(parent, name, make)?)
    }

    fn parent_of<'a>(&mut self, step: &'a Step) -> Result<(&OwnedFd, &'a OsStr)> {
        let (parent, name) = step
            .path
            .parent()
            .zip(step.path.file_name())
            .context("the root cannot be replaced")?;
        let kept = self
            .last_parent
            .take()
            .filter(|(path, _)| path.as_os_str() == parent);
        let opened = kept.map_or_else(
            || make_way(&self.frame, parent).map(|folder| (parent.into(), folder)),
            Ok,
        )?;
        Ok((&self.last_parent.insert(opened).1, name))
    }

    fn seed(&mut self, step: &Step, content: &Content) -> Result<()> {
        let (parent, name) = self.parent_of(step)?;
        match make_file(parent, name, 0o600) {
            Err(Errno::EEXIST) => Ok(()),
            made => write_text(made?, content),
        }
    }

    fn link(&mut self, step: &Step, target: &Path) -> Result<()> {
        let (parent, name) = self.parent_of(step)?;
        let link = || match symlinkat(target, parent, name) {
            Err(Errno::EEXIST) => match readlinkat(parent, name) {
                Ok(present) if present == target => Ok(()),
                Ok(_) => unlinkat(parent, name, UnlinkatFlags::NoRemoveDir)
                    .and_then(|()| symlinkat(target, parent, name)),
                Err(_) => Err(Errno::ENOTDIR),
            },
            linked => linked,
        };
        Ok(make_or_displace(parent, name, link)?)
    }
}

fn bind(source: &Path, attributes: u64) -> Result<OwnedFd> {
    Ok(copy_with(open_real(source)?, attributes)?)
}
