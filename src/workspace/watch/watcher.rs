//! The watch's thread: waits for changes, and has the guard look at them.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::eventfd::EventFd;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::activity::Activity;
use super::channels::LiveSandbox;
use super::events::{Batch, Events, Source};
use super::{HEARTBEAT, Shared};
use crate::staging::{Listing, Tree};
use crate::sync::lock;
use crate::wait;
use crate::workspace::area::parent;
use crate::workspace::checkpoint::history;
use crate::workspace::guard::{Guard, Guarded};
use crate::workspace::layer::{self, Layer, Phase, Visit};
use crate::workspace::memory::authors::Author;
use crate::workspace::scan::{Depth, Scan};
use crate::workspace::snapshot::{Snapshot, Stat};
use crate::workspace::survey::Survey;
use crate::workspace::{Area, Mode};

/// How often an idle watch looks at the sandbox's processes.
const TICK: Duration = Duration::from_millis(25);
/// How long a covered file may be missing while the host replaces it in two steps, as git does.
const REPLACED_WITHIN: Duration = Duration::from_millis(50);
/// With files changing in more rounds than this within [`RECENT`], the sandbox's writes say nothing about
/// who has made any one of them.
const BUSY: usize = 25;
const RECENT: Duration = Duration::from_millis(500);
/// The same goes for this many writes outside the workspace.
const NOISY: usize = 3;
/// A write is counted before its event is sent, so the two may fall in different rounds.
const EVENT_DELAY: Duration = Duration::from_millis(10);
/// How long a round may wait to learn that the sandbox has not written a changed instruction file.
const AUTHOR_KNOWN_WITHIN: Duration = Duration::from_millis(100);
/// In a row.
const MOST_FAILURES: usize = 20;

struct Watcher<'a> {
    shared: &'a Shared,
    events: Events,
    activity: Activity,
    /// Each area's private files, of which only the folders matter.
    layers: Vec<(Tree, Snapshot)>,
    /// What the sandbox had written before the last batch was read.
    written: u64,
    /// When the last rounds with changes were, oldest first. A large batch counts as several.
    rounds: VecDeque<Instant>,
    /// When a round last found both changes and writes.
    wrote_at: Option<Instant>,
    /// When the sandbox last wrote somewhere else, such as to a log in its home, oldest first.
    other_writes: VecDeque<Instant>,
    /// The last look left something to do.
    is_unfinished: bool,
}

pub fn run(shared: &Shared, stop: &EventFd) -> Result<()> {
    let mut watcher = Watcher::new(shared)?;
    watcher.flush()?;
    let mut next_scan = Some((Instant::now(), Depth::Names));
    let mut failures = 0;
    let mut next_heartbeat = Instant::now() + HEARTBEAT;
    loop {
        if next_heartbeat <= Instant::now() {
            watcher.heartbeat();
            next_heartbeat = Instant::now() + HEARTBEAT;
        }
        let round = match next_scan.filter(|(due, _)| *due <= Instant::now()) {
            Some((_, depth)) => watcher
                .scan_everything(depth)
                .map(|due| next_scan = watcher.events.has_gaps().then_some((due, Depth::Files))),
            None => watcher.catch_up(),
        };
        match round {
            Ok(()) => failures = 0,
            Err(error) if failures == MOST_FAILURES || shared.must_stop.load(Ordering::Relaxed) => {
                return Err(error);
            }
            // Files come and go while they are looked at. The next look finds them standing still.
            Err(_) => {
                failures += 1;
                shared.freeze()?;
                next_scan = Some((Instant::now(), Depth::Files));
            }
        }
        if watcher.events.has_gaps() {
            next_scan.get_or_insert((Instant::now(), Depth::Files));
        }
        let fds = [stop.as_fd()]
            .into_iter()
            .chain(watcher.events.descriptor());
        if wait::until_readable(fds, Some(Instant::now() + TICK))?[0] {
            return Ok(());
        }
    }
}

impl<'a> Watcher<'a> {
    fn new(shared: &'a Shared) -> Result<Self> {
        let guard = lock(&shared.guard);
        let is_in_memory = |guarded: &Guarded| {
            statfs(guarded.checkout.root())
                .is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
        };
        let open = |guarded: &Guarded| {
            Ok((
                Tree::open(&guarded.checkout.store.view())?,
                Snapshot::default(),
            ))
        };
        let activity = Activity::new(guard.init, guard.areas.first().is_some_and(is_in_memory));
        activity.sample();
        Ok(Self {
            shared,
            events: Events::new(),
            activity,
            layers: guard.areas.iter().map(open).collect::<Result<_>>()?,
            written: 0,
            rounds: VecDeque::new(),
            wrote_at: None,
            other_writes: VecDeque::new(),
            is_unfinished: false,
        })
    }

    /// From here on, a power cut cannot make the next run take this one's plants for the operator's.
    fn flush(&self) -> Result<()> {
        let guard = lock(&self.shared.guard);
        let live = guard
            .areas
            .iter()
            .filter(|guarded| guarded.checkout.area.mode == Mode::Live);
        let stores: Vec<_> = live.map(|guarded| guarded.checkout.store.clone()).collect();
        let run = guard.event.id.clone();
        // The disk may take its time, and the watch must not wait for it. Nobody needs the answer.
        std::thread::Builder::new().spawn(move || {
            stores.iter().try_for_each(|store| {
                history::flush(store).and_then(|()| layer::flush_guest(store, &run))
            })
        })?;
        Ok(())
    }

    /// After a crash, this tells the run's last writes from the operator's later ones.
    fn heartbeat(&self) {
        let guard = lock(&self.shared.guard);
        for guarded in &guard.areas {
            // Without it, more is put down to the sandbox.
            let _ = layer::heartbeat(&guarded.checkout.store, &guard.event.id);
        }
    }

    /// Notes who has changed the instructions, if this batch or a whole scan may have found a change.
    fn note_authors(&self, guard: &mut Guard, batch: Option<&Batch>) {
        let deadline = Instant::now() + AUTHOR_KNOWN_WITHIN;
        let author_of = |stat: &Stat| {
            if self.activity.was_idle_at(stat.changed) {
                Author::Operator
            } else if self.activity.has_not_written_since(stat.modified, deadline) {
                Author::ProbablyOperator
            } else {
                Author::Sandbox
            }
        };
        for (index, guarded) in guard.areas.iter_mut().enumerate() {
            let is_concerned = |batch: &Batch| {
                batch.changed.iter().any(|(source, path)| {
                    *source == Source::Area(index) && guarded.may_be_instructions(&guard.book, path)
                })
            };
            if guarded.checkout.area.mode == Mode::Live && batch.is_none_or(is_concerned) {
                guarded.note_authors(&guard.book, &guard.event.id, &author_of);
            }
        }
    }

    /// Gives the time before which another such scan would take too much of the machine.
    fn scan_everything(&mut self, depth: Depth) -> Result<Instant> {
        let began = Instant::now();
        let written = self.activity.bytes_written();
        self.activity.sample();
        let mut guard = lock(&self.shared.guard);
        for (index, guarded) in guard.areas.iter_mut().enumerate() {
            guarded.checkout.refresh()?;
            let on_folder = watching(self.shared, &self.events, Source::Area(index));
            guarded.snapshot = Scan {
                on_folder: &on_folder,
                ..guarded.scan(depth)
            }
            .all(&guarded.snapshot)?;
            let (tree, snapshot) = &mut self.layers[index];
            let on_folder = watching(self.shared, &self.events, Source::Layer(index));
            *snapshot = Scan {
                on_folder: &on_folder,
                ..Scan::new(tree, &Area::default(), Depth::Names)
            }
            .all(snapshot)?;
        }
        self.note_authors(&mut guard, None);
        self.look(&mut guard, None, true)?;
        self.written = written;
        Ok(Instant::now() + (3 * began.elapsed()).max(4 * TICK))
    }

    fn catch_up(&mut self) -> Result<()> {
        self.activity.sample();
        let written = self.activity.bytes_written();
        let mut batch = Batch::default();
        self.events.read(&mut batch)?;
        if batch.is_flood() {
            self.shared.freeze()?;
            self.events.read(&mut batch)?;
        }
        self.count(batch.count);
        self.other_writes.retain(|time| time.elapsed() < RECENT);
        if batch.changed.is_empty() && written != self.written {
            self.other_writes.push_back(Instant::now());
        }
        if batch.has_overflowed {
            return self.scan_everything(Depth::Files).map(drop);
        }
        if !batch.changed.is_empty() || batch.is_flood() || self.is_unfinished {
            let mut guard = lock(&self.shared.guard);
            let (folders, concerns_a_layer) = self.update_snapshots(&mut guard, &batch)?;
            self.note_authors(&mut guard, Some(&batch));
            self.look(
                &mut guard,
                Some(&folders),
                concerns_a_layer || self.is_unfinished,
            )?;
            drop(guard);
            if written != self.written {
                self.wrote_at = Some(Instant::now());
            }
            // Events gather meanwhile, which saves a busy sandbox most of the rounds.
            std::thread::sleep(Duration::from_millis(if self.is_busy() { 2 } else { 0 }));
        }
        self.written = written;
        Ok(())
    }

    fn count(&mut self, events: usize) {
        self.rounds.extend(std::iter::repeat_n(
            Instant::now(),
            events.div_ceil(20).min(BUSY),
        ));
        self.rounds.drain(..self.rounds.len().saturating_sub(BUSY));
    }

    /// Whether the sandbox's writes point to it as the maker of what has just changed.
    fn has_just_written(&self) -> bool {
        let is_recent = self
            .wrote_at
            .is_some_and(|time| time.elapsed() < EVENT_DELAY);
        !self.is_busy()
            && self.other_writes.len() < NOISY
            && (is_recent
                || self.activity.bytes_written() != self.written
                || self.activity.bytes_written_once_reaped() != self.written)
    }

    fn is_busy(&self) -> bool {
        self.rounds.len() == BUSY && self.rounds[0].elapsed() < RECENT
    }

    /// Gives each area's changed folders, and whether any change concerns a private layer.
    fn update_snapshots(
        &mut self,
        guard: &mut Guard,
        batch: &Batch,
    ) -> Result<(Vec<Vec<PathBuf>>, bool)> {
        let mut folders = vec![Vec::new(); guard.areas.len()];
        let mut concerns_a_layer = false;
        for guarded in &mut guard.areas {
            guarded.checkout.refresh()?;
        }
        let deadline = Instant::now() + REPLACED_WITHIN;
        for (source, path) in &batch.changed {
            let on_folder = watching(self.shared, &self.events, *source);
            match *source {
                Source::Layer(index) => {
                    concerns_a_layer = true;
                    let (tree, snapshot) = &mut self.layers[index];
                    Scan {
                        on_folder: &on_folder,
                        ..Scan::new(tree, &Area::default(), Depth::Names)
                    }
                    .update(snapshot, path)?;
                }
                Source::Area(index) => {
                    let Guarded {
                        checkout,
                        snapshot,
                        sites,
                        ..
                    } = &mut guard.areas[index];
                    let is_missing = || {
                        checkout.tree.stat(path).is_ok_and(|found| found.is_none())
                            && checkout
                                .tree
                                .stat(parent(path))
                                .is_ok_and(|found| found.is_some())
                    };
                    while sites.contains_key(path.as_os_str())
                        && is_missing()
                        && Instant::now() < deadline
                    {
                        std::thread::sleep(Duration::from_micros(200));
                    }
                    let is_index =
                        path.ends_with("index") && checkout.area.git_dir_of(path).is_some();
                    concerns_a_layer |=
                        is_index || Layer::concerns(sites, path) || checkout.area.leaves_out(path);
                    let scan = Scan {
                        on_folder: &on_folder,
                        ..Scan::new(&checkout.tree, &checkout.area, Depth::Files)
                    };
                    folders[index].extend(scan.update(snapshot, path)?);
                }
            }
        }
        for folders in &mut folders {
            folders.sort_unstable();
            folders.dedup();
        }
        Ok((folders, concerns_a_layer))
    }

    /// Surveys these folders of each area, or all, and covers what needs it.
    fn look(
        &mut self,
        guard: &mut Guard,
        folders: Option<&[Vec<PathBuf>]>,
        concerns_a_layer: bool,
    ) -> Result<()> {
        let roots = guard.roots();
        let was_idle_at = |time| self.activity.was_idle_at(time);
        let Guard {
            book,
            event,
            areas,
            init,
            ..
        } = guard;
        let mut is_unfinished = false;
        for (index, guarded) in areas.iter_mut().enumerate() {
            let folders = folders.map(|folders| &folders[index][..]);
            guarded.examine(book, folders)?;
            let surveyor = guarded.surveyor(book, &roots);
            let survey = match folders {
                Some(folders) => surveyor.of(folders.iter().map(|folder| &**folder)),
                None => surveyor.all(),
            };
            guarded.cover_channels(
                &survey,
                Some(LiveSandbox {
                    init: *init,
                    was_idle_at: &was_idle_at,
                }),
            );
            if guarded.checkout.area.mode == Mode::Live {
                guarded.unshare_hard_links(&survey, false)?;
            }
            if !concerns_a_layer && !has_news(guarded, &survey) {
                continue;
            }
            let _turn = guarded.checkout.store.lock()?;
            let visit = Visit {
                was_idle_at: &was_idle_at,
                has_written: &|| self.has_just_written(),
                freeze: &|| self.shared.freeze(),
                ..Visit::new(&event.id, Phase::Live, &roots)
            };
            let news = guarded.update_layer(book, &survey, visit, |_| {})?;
            is_unfinished |= news.is_unfinished;
            if !news.taken.is_empty() {
                let taken = news
                    .taken
                    .into_iter()
                    .map(|(path, reason)| (roots[index].join(path), reason));
                lock(&self.shared.taken).extend(taken);
                self.shared.ring(Duration::from_nanos(1))?;
            }
        }
        self.is_unfinished = is_unfinished;
        self.shared.cover(guard)
    }
}

fn has_news(guarded: &Guarded, survey: &Survey) -> bool {
    let is_new = |path: &Path| !guarded.sites.contains_key(path.as_os_str());
    survey.protected.keys().any(|path| is_new(path))
        || survey.secrets.iter().any(|path| is_new(path))
}

/// Each folder is watched before it is read, so that nothing falls in between.
fn watching<'a>(
    shared: &'a Shared,
    events: &'a Events,
    source: Source,
) -> impl Fn(&Path, &Listing) -> Result<()> + 'a {
    move |path, folder| {
        ensure!(
            !shared.must_stop.load(Ordering::Relaxed),
            "the run has ended"
        );
        events.watch(source, path, folder);
        Ok(())
    }
}
