//! What a run would cover, in an area that no sandbox is using.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use crate::plan::reach::Covered;
use crate::state::State;
use crate::workspace::area::{Area, Checkout, Mode};
use crate::workspace::checkpoint::{Checkpoint, Pack};
use crate::workspace::named::Named;
use crate::workspace::scan::{Depth, Scan};
use crate::workspace::snapshot::Snapshot;
use crate::workspace::survey::{Role, Survey, Surveyor};
use crate::workspace::{Rulebook, secrets};

/// Surveys an area in which everything is the operator's. What a protected link leads to is protected too.
pub(in crate::workspace) fn survey_as_it_stands(
    checkout: &Checkout,
    snapshot: &Snapshot,
    book: &Rulebook,
    roots: &[PathBuf],
) -> Result<(Named, Survey)> {
    let area = &checkout.area;
    let mut named = Named::find(checkout, snapshot)?;
    let survey_with = |named: &Named| {
        Surveyor {
            area,
            snapshot,
            book,
            named,
            roots,
            before: snapshot,
        }
        .all()
    };
    let mut survey = survey_with(&named);
    let mut has_more = false;
    for (link, role) in survey
        .protected_links
        .iter()
        .filter(|(_, role)| *role != Role::Gitfile)
    {
        let is_prose = link
            .ancestors()
            .any(|above| book.rules().prose.matches(above));
        // A link such as `.config` is protected only so that none is planted.
        let is_on_the_way = *role != Role::Hooks
            && !named.protects(link)
            && survey.protected.contains_key(link.as_os_str())
            && !book.rules().protected.matches(link);
        if !is_on_the_way && !is_prose {
            has_more |= named.add(area, &area.root.join(link)).is_some();
        }
    }
    if has_more {
        survey = survey_with(&named);
    }
    Ok((named, survey))
}

/// What a run would cover, by absolute path. It changes nothing.
pub fn preview(
    state: &State,
    areas: &[Area],
    book: &Rulebook,
) -> Result<BTreeMap<PathBuf, Covered>> {
    let roots: Vec<PathBuf> = areas.iter().map(|area| area.root.to_path_buf()).collect();
    let mut covered = BTreeMap::new();
    for area in areas {
        let checkout = Checkout::open(state, area.clone())?;
        let previous = Pack::open_to_read(&checkout.store)
            .map(|pack| Checkpoint::latest(&checkout, &pack))
            .unwrap_or_default();
        let mut snapshot = Scan::new(&checkout.tree, area, Depth::Files).all(&previous.snapshot)?;
        secrets::examine(area, &checkout.tree, book, &mut snapshot, None)?;
        let (named, survey) = survey_as_it_stands(&checkout, &snapshot, book, &roots)?;
        let is_covered = |role: &Role| {
            matches!(
                role,
                Role::Settings | Role::Named | Role::Hooks | Role::GitConfig
            )
        };
        let protected = survey
            .protected
            .iter()
            .filter(|(_, role)| area.mode == Mode::Live && is_covered(role));
        covered.extend(protected.map(|(path, _)| (area.root.join(path), Covered::Protected)));
        let hidden =
            crate::workspace::layer::would_hide(&checkout, book, &survey, &snapshot, &named)?;
        covered.extend(
            hidden
                .into_keys()
                .map(|path| (area.root.join(path), Covered::Secret)),
        );
    }
    Ok(covered)
}
