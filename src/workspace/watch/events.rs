//! inotify on every folder of a run's areas, and of their private layers.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use crate::staging::Listing;
use crate::sync::lock;

/// More events than this at once are a flood.
const MOST_AT_ONCE: usize = 4096;

/// One watched tree.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// By its place among the run's areas.
    Area(usize),
    Layer(usize),
}

pub struct Events {
    /// `None` if the user has no instance left.
    inotify: Option<Inotify>,
    folders: Mutex<HashMap<WatchDescriptor, (Source, PathBuf)>>,
    has_gaps: AtomicBool,
}

#[derive(Default)]
pub struct Batch {
    pub changed: BTreeSet<(Source, PathBuf)>,
    pub count: usize,
    /// Some events were lost.
    pub has_overflowed: bool,
}

impl Batch {
    pub fn is_flood(&self) -> bool {
        self.has_overflowed || self.count > MOST_AT_ONCE
    }
}

impl Events {
    pub fn new() -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        Self {
            has_gaps: inotify.is_none().into(),
            inotify,
            folders: Mutex::default(),
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Whether the user's limits have left folders unwatched, which then have to be scanned again and again.
    pub fn has_gaps(&self) -> bool {
        self.has_gaps.load(Ordering::Relaxed)
    }

    pub fn watch(&self, source: Source, path: &Path, folder: &Listing) {
        let Some(inotify) = &self.inotify else { return };
        let events = AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_MODIFY
            | AddWatchFlags::IN_ATTRIB;
        match inotify.add_watch(
            &*format!("/proc/self/fd/{}", folder.as_fd().as_raw_fd()),
            events,
        ) {
            Ok(watch) => drop(lock(&self.folders).insert(watch, (source, path.into()))),
            Err(_) => self.has_gaps.store(true, Ordering::Relaxed),
        }
    }

    /// Adds what has happened since the last call to `batch`.
    pub fn read(&self, batch: &mut Batch) -> nix::Result<()> {
        let Some(inotify) = &self.inotify else {
            return Ok(());
        };
        let mut folders = lock(&self.folders);
        let limit = batch.count + 4 * MOST_AT_ONCE;
        while batch.count < limit {
            let events = match inotify.read_events() {
                Err(Errno::EAGAIN) => break,
                events => events?,
            };
            batch.count += events.len();
            for event in events {
                batch.has_overflowed |= event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW);
                if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                    folders.remove(&event.wd);
                }
                // A folder's mode is loosened to read it, which must not lead to reading it again.
                let is_folders_mode = event
                    .mask
                    .contains(AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_ISDIR);
                if let Some(((source, folder), name)) = folders
                    .get(&event.wd)
                    .zip(event.name)
                    .filter(|_| !is_folders_mode)
                {
                    batch.changed.insert((*source, folder.join(name)));
                }
            }
        }
        Ok(())
    }
}
