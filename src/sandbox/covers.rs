//! Keeps covers in place. When the host saves a file by rename, a mount over it vanishes inside.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use super::paths::open_real;
use super::root::{PARTS, cover};
use crate::plan::step::{Access, Action, Step};
use crate::sys::{self, mount};
use crate::text::OsText;

#[derive(Default)]
pub struct Covers {
    /// Each with its index in the plan, parents first.
    steps: Vec<(usize, Step)>,
    folders: BTreeSet<OsText>,
    /// dnotify, which unlike inotify costs nothing at exit and has no limit for each user.
    watches: Vec<OwnedFd>,
}

impl Covers {
    pub fn watch(steps: Vec<Step>) -> Result<Self> {
        let mut covers = Self::default();
        let mut grants: Vec<OsText> = Vec::new();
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
                grants.push(step.path);
            } else if !widens && !step.path.starts_with("/proc") {
                let grant = grants
                    .iter()
                    .rfind(|grant| step.path.starts_with(grant))
                    .context("a cover is in no grant")?;
                covers.folders.extend(
                    step.path
                        .ancestors()
                        .skip(1)
                        .take_while(|folder| folder.starts_with(grant))
                        .map(OsText::from),
                );
                covers.steps.push((index, step));
            }
        }
        covers.renew_watches()?;
        // The host may have replaced one before the watches were set.
        covers.repair()?;
        Ok(covers)
    }

    fn renew_watches(&mut self) -> Result<()> {
        let open = |folder: &OsText| {
            open(
                &**folder,
                OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
                Mode::empty(),
            )
        };
        let watch = |folder: OwnedFd| sys::fd::notify_of_entries(&folder).map(|()| folder);
        let opened = self.folders.iter().map(open).filter(|opened| {
            !matches!(
                opened,
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP)
            )
        });
        self.watches = opened
            .map(|opened| opened.and_then(watch))
            .collect::<nix::Result<_>>()?;
        Ok(())
    }

    /// Puts back every cover that is gone, and gives their paths.
    pub fn repair(&mut self) -> Result<Vec<OsText>> {
        if self
            .steps
            .iter()
            .all(|(_, step)| mount::is_mounted_on(&step.path) == Ok(true))
        {
            return Ok(Vec::new());
        }
        // The folders themselves may be new.
        self.renew_watches()?;
        let mut restored = Vec::new();
        for (index, step) in &self.steps {
            if restore(*index, step).with_context(|| format!("at {}", step.path))? {
                restored.push(step.path.clone());
            }
        }
        Ok(restored)
    }
}

fn restore(index: usize, step: &Step) -> Result<bool> {
    for tries in 0..1000 {
        let target = match open_real(&step.path) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => return Ok(false),
            opened => opened?,
        };
        if mount::is_mounted_on(&step.path) == Ok(true) {
            return Ok(tries > 0);
        }
        match cover(&open_real(Path::new(PARTS))?, index, &step.action, &target)
            .and_then(|cover| mount::attach(cover, target))
        {
            // The host may have replaced it yet again.
            Ok(()) | Err(Errno::ENOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bail!("its cover does not stay")
}
