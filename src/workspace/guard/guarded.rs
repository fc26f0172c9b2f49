//! One area of a run, and the looks that the guard takes at it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::survey_as_it_stands;
use crate::sandbox::message::{Cover, CoverSource};
use crate::text::{self, OsText};
use crate::workspace::area::Checkout;
use crate::workspace::checkpoint::{Checkpoint, Pack};
use crate::workspace::layer::{Layer, News, Phase, Visit};
use crate::workspace::memory::authors::{Author, Authors};
use crate::workspace::named::Named;
use crate::workspace::scan::{Depth, Scan};
use crate::workspace::snapshot::Snapshot;
use crate::workspace::survey::{Role, Survey, Surveyor};
use crate::workspace::version::Side;
use crate::workspace::watch::channels::{self, LiveSandbox};
use crate::workspace::{Rulebook, hard_links, secrets};

pub(in crate::workspace) struct Guarded {
    pub checkout: Checkout,
    pub(super) pack: Pack,
    pub(super) before: Checkpoint,
    /// What the last look saw.
    pub snapshot: Snapshot,
    pub(super) named: Named,
    /// The layer's, as of the last look.
    pub sites: BTreeMap<OsText, Role>,
    pub(super) layer_covers: Vec<Cover>,
    /// Over the host's sockets and pipes, and over hard links that could not be parted.
    pub(super) other_covers: BTreeMap<PathBuf, CoverSource>,
    pub(super) hidden: Vec<PathBuf>,
    /// As of the watch's last look at them.
    pub(super) instructions: BTreeSet<PathBuf>,
    pub(super) authors: Authors,
}

impl Guarded {
    /// The caller has the store's lock.
    pub(super) fn open(checkout: Checkout) -> Result<Self> {
        let pack = Pack::open(&checkout.store)?;
        let before = Checkpoint::latest(&checkout, &pack);
        Ok(Self {
            snapshot: before.snapshot.clone(),
            checkout,
            pack,
            before,
            named: Named::default(),
            sites: BTreeMap::new(),
            layer_covers: Vec::new(),
            other_covers: BTreeMap::new(),
            hidden: Vec::new(),
            instructions: BTreeSet::new(),
            authors: Authors::default(),
        })
    }

    pub fn scan(&self, depth: Depth) -> Scan<'_> {
        Scan::new(&self.checkout.tree, &self.checkout.area, depth)
    }

    pub fn examine(&mut self, book: &Rulebook, folders: Option<&[PathBuf]>) -> Result<()> {
        secrets::examine(
            &self.checkout.area,
            &self.checkout.tree,
            book,
            &mut self.snapshot,
            folders,
        )
    }

    pub fn surveyor<'a>(&'a self, book: &'a Rulebook, roots: &'a [PathBuf]) -> Surveyor<'a> {
        let Self {
            checkout,
            snapshot,
            named,
            before,
            ..
        } = self;
        Surveyor {
            area: &checkout.area,
            snapshot,
            book,
            named,
            roots,
            before: &before.snapshot,
        }
    }

    pub(super) fn first_survey(&mut self, book: &Rulebook, roots: &[PathBuf]) -> Result<Survey> {
        self.snapshot = self.scan(Depth::Files).all(&self.snapshot)?;
        self.examine(book, None)?;
        let (named, survey) = survey_as_it_stands(&self.checkout, &self.snapshot, book, roots)?;
        self.named = named;
        Ok(survey)
    }

    /// Tells whether any file has been replaced.
    pub fn unshare_hard_links(&mut self, survey: &Survey, says_so: bool) -> Result<bool> {
        let mut shared = hard_links::shared(&self.snapshot, survey);
        shared.retain(|path| !self.other_covers.contains_key(path));
        let outcome = hard_links::unshare(&self.checkout.tree, &self.snapshot, &shared)?;
        if says_so
            && outcome
                .copied
                .iter()
                .any(|path| self.checkout.area.git_dir_of(path).is_none())
        {
            let count = text::counted(outcome.copied.len(), "file");
            text::say(format_args!(
                "made copies of {count} in {} that were hard links to files outside",
                self.checkout.area.root
            ));
        }
        self.other_covers.extend(
            outcome
                .still_shared
                .into_iter()
                .map(|path| (path, CoverSource::ReadOnly)),
        );
        Ok(!outcome.copied.is_empty())
    }

    pub fn cover_channels(&mut self, survey: &Survey, sandbox: Option<LiveSandbox>) {
        let Self {
            checkout,
            snapshot,
            other_covers,
            ..
        } = self;
        other_covers.retain(|path, _| snapshot.get(path).is_some());
        for path in survey
            .channels
            .iter()
            .filter(|path| !checkout.area.reveals(path))
        {
            if !other_covers.contains_key(path)
                && channels::is_the_hosts(&checkout.tree, path, sandbox)
            {
                other_covers.insert(path.clone(), CoverSource::Empty);
            }
        }
    }

    /// Admits what the survey has found, and syncs the layer. The caller has the store's lock. `prepare`
    /// is shown the layer before anything in it changes.
    pub fn update_layer(
        &mut self,
        book: &Rulebook,
        survey: &Survey,
        visit: Visit,
        prepare: impl FnOnce(&mut Layer),
    ) -> Result<News> {
        let phase = visit.phase;
        let run = visit.run;
        let mut layer = Layer::open(&self.checkout, book, visit)?;
        prepare(&mut layer);
        let present = Side::present(&self.snapshot, &self.pack, &self.checkout.tree);
        layer.admit(survey, present, &self.before.snapshot, &self.named)?;
        layer.update(&self.snapshot)?;
        if phase == Phase::Live {
            for site in layer
                .sites()
                .keys()
                .filter(|site| !self.sites.contains_key(*site))
            {
                layer.copy_folders(site)?;
            }
        }
        if phase != Phase::End {
            self.layer_covers = layer.covers()?;
        }
        if let Err(error) = layer.publish(false) {
            let problem = format!(
                "has private changes that could not be listed, and the next run will list: {error:#}"
            );
            layer.news.problems.push((PathBuf::new(), problem));
        }
        if phase == Phase::Start {
            layer.forget_reads()?;
        }
        layer.news.behind = layer.behind().map(Path::to_owned).collect();
        self.sites = layer.sites();
        self.hidden = layer.hidden().into_keys().collect();
        let news = layer.news;
        // The sandbox may be at rest by the time that its prose reaches the host.
        if phase != Phase::Start {
            self.note_author_of(&news.passed_prose, run, &|_| Author::Sandbox);
        }
        Ok(news)
    }

    /// The layer writes by rename, which a look at the folders shows, but for git's configuration.
    pub(super) fn rescan_after_writes(&mut self, book: &Rulebook) -> Result<()> {
        let scan = self.scan(Depth::Names);
        let mut snapshot = scan.all(&self.snapshot)?;
        for (config, _) in self
            .sites
            .iter()
            .filter(|(_, role)| **role == Role::GitConfig)
        {
            let stat = self
                .checkout
                .tree
                .stat(config)?
                .map(|found| crate::workspace::snapshot::Stat::from(&found));
            if snapshot
                .get(config)
                .zip(stat)
                .is_some_and(|(entry, stat)| !entry.stat.is_same(&stat))
            {
                scan.update(&mut snapshot, config)?;
            }
        }
        self.snapshot = snapshot;
        self.examine(book, None)
    }
}
