//! Keeps covers in place. When the host saves a file by rename, a mount over it vanishes inside.
//!
//! Some are steps of the plan. The others are the workspace guard's, and change while the run lives.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MntFlags, umount2};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, SFlag, fstat};

use super::message::{Cover, CoverSource};
use super::paths::{attributes_for, copy_with, kind_of, open_real};
use super::root::{PARTS, cover};
use super::step::{Access, Action, Step};
use crate::sys::{self, mount};
use crate::text::OsText;

#[derive(Default)]
pub struct Covers {
    /// Each with its index in the plan, parents first.
    steps: Vec<(usize, Step)>,
    guarded: Vec<Cover>,
    /// The steps that show a folder of the host.
    grants: Vec<OsText>,
    /// dnotify, which unlike inotify costs nothing at exit and has no limit for each user.
    watches: Vec<OwnedFd>,
}

impl Covers {
    pub fn watch(steps: Vec<Step>) -> Result<Self> {
        let mut covers = Self::default();
        for (index, step) in steps.into_iter().enumerate() {
            // A lost grant leaves less access than before, which needs no repair.
            let widens = matches!(
                step.action,
                Action::Bind {
                    access: Access::Write,
                    ..
                } | Action::Home { .. }
                    | Action::Private
            );
            if !step.covers {
                covers.grants.push(step.path);
            } else if !widens && !step.path.starts_with("/proc") {
                covers.steps.push((index, step));
            }
        }
        covers.renew_watches()?;
        // The host may have replaced one before the watches were set.
        covers.repair()?;
        Ok(covers)
    }

    fn paths(&self) -> impl Iterator<Item = &OsText> {
        self.guarded
            .iter()
            .map(|cover| &cover.path)
            .chain(self.steps.iter().map(|(_, step)| &step.path))
    }

    fn renew_watches(&mut self) -> Result<()> {
        let mut folders = BTreeSet::new();
        for path in self.paths() {
            let grant = self
                .grants
                .iter()
                .rfind(|grant| path.starts_with(grant))
                .context("a cover is in no grant")?;
            folders.extend(
                path.ancestors()
                    .skip(1)
                    .take_while(|folder| folder.starts_with(grant)),
            );
        }
        if folders.len() > 256 {
            let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
            setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        }
        let mut watches = Vec::new();
        for folder in folders {
            match open(folder, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()) {
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => {}
                opened => {
                    let folder = opened?;
                    sys::fd::notify_of_entries(&folder)?;
                    watches.push(folder);
                }
            }
        }
        self.watches = watches;
        Ok(())
    }

    /// Makes these the guard's covers.
    pub fn replace_guarded(&mut self, covers: Vec<Cover>) -> Result<()> {
        let earlier = std::mem::replace(&mut self.guarded, covers);
        let is_wanted = |old: &&Cover| self.guarded.iter().any(|cover| cover.path == old.path);
        earlier
            .iter()
            .filter(|old| !is_wanted(old))
            .for_each(uncover);
        self.renew_watches()?;
        for cover in self.guarded.iter().filter(|cover| !earlier.contains(cover)) {
            mount_on(&cover.path, true, |target| guarded_mount(cover, target))
                .with_context(|| format!("at {}", cover.path))?;
        }
        self.repair().map(drop)
    }

    /// Puts back every cover that is gone, and gives their paths.
    pub fn repair(&mut self) -> Result<Vec<OsText>> {
        let is_whole = |path: &OsText| mount::is_mounted_on(path) == Ok(true);
        if self.paths().all(is_whole) {
            return Ok(Vec::new());
        }
        let mut restored = self.restore()?;
        // The folders themselves may be new, and may have changed again before they were watched.
        self.renew_watches()?;
        restored.extend(self.restore()?);
        Ok(restored)
    }

    fn restore(&self) -> Result<Vec<OsText>> {
        let mut restored = Vec::new();
        for cover in &self.guarded {
            if mount_on(&cover.path, false, |target| guarded_mount(cover, target))
                .with_context(|| format!("at {}", cover.path))?
            {
                restored.push(cover.path.clone());
            }
        }
        for (index, step) in &self.steps {
            let attach = |target: &OwnedFd| {
                mount::attach(
                    cover(&open_real(Path::new(PARTS))?, *index, &step.action, target)?,
                    target,
                )
            };
            if mount_on(&step.path, false, attach).with_context(|| format!("at {}", step.path))? {
                restored.push(step.path.clone());
            }
        }
        Ok(restored)
    }
}

/// Has `attach` mount on what is at a path, unless something is mounted there. With `on_top`, it does so
/// in any case. Tells whether it has.
fn mount_on(
    path: &Path,
    on_top: bool,
    attach: impl Fn(&OwnedFd) -> nix::Result<()>,
) -> Result<bool> {
    for tries in 0..1000 {
        let target = match open_real(path) {
            // What init cannot reach, no command can.
            Err(
                Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EACCES | Errno::ENAMETOOLONG,
            ) => return Ok(false),
            opened => opened?,
        };
        if (tries > 0 || !on_top) && mount::is_mounted_on(path) == Ok(true) {
            return Ok(tries > 0);
        }
        match attach(&target) {
            Ok(()) => {}
            // Nothing can be mounted on a cover whose own file has been removed.
            Err(Errno::ENOENT) if on_top && tries == 0 => {
                if unmount(&target).is_ok() {
                    return mount_on(path, false, attach);
                }
            }
            // The host may have replaced it yet again.
            Err(Errno::ENOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bail!("its cover does not stay")
}

/// If the sandbox has spoilt its private version, the path appears empty.
fn guarded_mount(wanted: &Cover, target: &OwnedFd) -> nix::Result<()> {
    let is_folder = |file: &OwnedFd| kind_of(file) == Ok(SFlag::S_IFDIR);
    let fixed = |action| cover(&open_real(Path::new(PARTS))?, 0, &action, target);
    let mount = match &wanted.source {
        CoverSource::ReadOnly => fixed(Action::Pin {
            access: Access::Read,
        })?,
        CoverSource::Empty => fixed(Action::Empty)?,
        CoverSource::Layer {
            path, is_writable, ..
        } => match open_real(path) {
            Ok(source) if is_folder(&source) == is_folder(target) => copy_with(
                source,
                attributes_for(if *is_writable {
                    Access::Write
                } else {
                    Access::Read
                }),
            )?,
            _ => fixed(Action::Empty)?,
        },
    };
    // Copied first, since the cover hides them.
    let mut kept = Vec::new();
    for path in &wanted.keep {
        if let Some(folder) = open_real(path).ok().filter(is_folder)
            && let Ok(tree) = mount::copy(folder)
        {
            kept.push((path, tree));
        }
    }
    mount::attach(mount, target)?;
    for (path, tree) in kept {
        if let Some(place) = open_real(path).ok().filter(is_folder) {
            mount::attach(tree, place)?;
        }
    }
    Ok(())
}

/// A sandbox can move another cover to that path, so the mount is known by what it shows.
fn uncover(cover: &Cover) {
    if let CoverSource::Layer { inode, .. } = cover.source
        && let Ok(mounted) = open_real(&cover.path)
        && fstat(&mounted).is_ok_and(|found| found.st_ino == inode)
    {
        // If this fails, the sandbox only goes on seeing its private version.
        let _ = unmount(&mounted);
    }
}

fn unmount(mounted: &OwnedFd) -> nix::Result<()> {
    umount2(
        &*format!("/proc/self/fd/{}", mounted.as_raw_fd()),
        MntFlags::MNT_DETACH,
    )
}
