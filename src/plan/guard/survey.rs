//! The look around before a run. It has a budget, so that it does not grow with the workspace.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::look::{Found, Place, Zone};
use super::{Area, Memory};
use crate::sys::folder::Listing;
use crate::text::OsText;

/// Budgets count names read. Opening a folder costs about as much as this many.
const FOLDER_COST: usize = 24;
/// In a huge workspace this would reach next to nothing, so there it is not spent.
const USUAL_BUDGET: usize = 800;
/// Spent once on a workspace. Later runs go straight to the places that it and the last check found.
const FIRST_BUDGET: usize = 100_000;
/// For the root, git's folders, settings and remembered sites.
const PRIORITY_BUDGET: usize = 100_000;
/// Most names read in one ordinary folder, unless this is the first survey.
const USUAL_NAMES: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub protected: Vec<Found>,
    pub secrets: Vec<PathBuf>,
    pub git_dirs: Vec<PathBuf>,
    /// The protected ones.
    pub folders_at_root: Vec<PathBuf>,
    pub sites: BTreeSet<OsText>,
    /// It saw everything but packages and git's storage.
    pub is_complete: bool,
    /// The workspace is more than the usual budget covers.
    pub is_large: bool,
}

impl Survey {
    pub fn of(area: &Area, memory: &Memory) -> Self {
        let mut usual = Self::within(
            area,
            memory,
            if memory.is_huge { 0 } else { USUAL_BUDGET },
            USUAL_NAMES,
        );
        let is_large = !usual.is_complete;
        let likely = memory
            .packages
            .iter()
            .filter(|_| is_large)
            .flat_map(|package| [".env", ".env.local"].map(|name| package.join(name)));
        usual
            .secrets
            .extend(likely.filter(|path| area.root.join(path).exists()));
        let survey = if is_large && !memory.is_surveyed {
            Self::within(area, memory, FIRST_BUDGET, FIRST_BUDGET / 20)
        } else {
            usual
        };
        Self { is_large, ..survey }
    }

    fn within(area: &Area, memory: &Memory, mut budget: usize, most_names: usize) -> Self {
        let mut survey = Self {
            is_complete: true,
            ..Self::default()
        };
        let remembered = memory
            .sites
            .iter()
            .map(|site| &**site)
            .chain(memory.hidden.iter().filter_map(|path| path.parent()));
        let mut first: VecDeque<Place> = area
            .first_places()
            .into_iter()
            .chain(remembered.map(|site| area.place_at(site)))
            .collect();
        let (mut rest, mut seen, mut priority_budget) =
            (VecDeque::new(), HashSet::new(), PRIORITY_BUDGET);
        loop {
            let (queue, left) = if first.is_empty() {
                (&mut rest, &mut budget)
            } else {
                (&mut first, &mut priority_budget)
            };
            let Some(place) = queue.pop_front() else {
                return survey;
            };
            if *left == 0 {
                survey.is_complete = false;
                queue.clear();
            } else if seen.insert(place.path.clone()) {
                let most = if place.zone == Zone::Protected {
                    *left
                } else {
                    most_names.min(*left)
                };
                let (cost, below) = survey.look(area, &place, most);
                *left = left.saturating_sub(cost);
                for place in below.into_iter().filter(|place| !place.is_unsurveyed) {
                    if place.zone == Zone::Protected {
                        first.push_front(place)
                    } else {
                        rest.push_back(place)
                    }
                }
            }
        }
    }

    /// Gives the cost, and the folders below.
    fn look(&mut self, area: &Area, place: &Place, most: usize) -> (usize, Vec<Place>) {
        let folder = File::options()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(area.root.join(&place.path).components().as_path());
        let sight = match folder.and_then(|folder| area.look(place, &Listing(folder), most)) {
            Ok(sight) => sight,
            Err(error) => {
                self.is_complete &= !matches!(
                    error.raw_os_error(),
                    Some(libc::EACCES | libc::ENAMETOOLONG)
                );
                return (FOLDER_COST, Vec::new());
            }
        };
        self.is_complete &= sight.is_whole;
        if place.path.as_os_str().is_empty() {
            let protected = sight
                .folders
                .iter()
                .filter(|folder| folder.zone == Zone::Protected);
            self.folders_at_root
                .extend(protected.map(|folder| folder.path.clone()));
        }
        self.protected.extend(sight.protected);
        self.secrets.extend(sight.secrets);
        self.git_dirs
            .extend(sight.is_git_dir.then(|| place.path.clone()));
        self.sites
            .extend((sight.is_site && place.zone == Zone::Ordinary).then(|| (&place.path).into()));
        (FOLDER_COST + sight.names_read, sight.folders)
    }
}
