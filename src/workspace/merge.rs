//! The three-way merge of one path.

use super::version::{FileVersion, Version, are_same};

const LARGEST_MERGED: u64 = 4 << 20;

pub enum Merged<'a> {
    /// The host has what it should.
    Keep,
    /// With `None`, the path is removed.
    Write(Option<Version<'a>>),
    Conflict,
}

/// `ours` is the host's version, `theirs` the sandbox's, and `base` the one that both started from.
pub fn three_way<'a>(
    base: Option<&Version>,
    ours: Option<&Version<'a>>,
    theirs: Option<&Version<'a>>,
) -> Merged<'a> {
    if are_same(ours, theirs) || are_same(base, theirs) {
        return Merged::Keep;
    }
    if are_same(ours, base) {
        return Merged::Write(theirs.cloned());
    }
    match (base, ours, theirs) {
        (Some(Version::File(base)), Some(Version::File(ours)), Some(Version::File(theirs))) => {
            merge_files(base, ours, theirs)
                .map_or(Merged::Conflict, |merged| Merged::Write(Some(merged)))
        }
        // A folder's mode is not worth a conflict, and what is in it is merged by itself.
        (_, Some(Version::Folder { .. }), Some(Version::Folder { .. }))
        | (Some(Version::Folder { .. }), None, Some(Version::Folder { .. })) => Merged::Keep,
        (Some(Version::Folder { .. }), Some(Version::Folder { .. }), None) => Merged::Write(None),
        _ => Merged::Conflict,
    }
}

fn merge_files<'a>(
    base: &FileVersion,
    ours: &FileVersion<'a>,
    theirs: &FileVersion<'a>,
) -> Option<Version<'a>> {
    // Each bit of the mode comes from the side that changed it.
    let changed_by_them = base.mode ^ theirs.mode;
    let mode = ours.mode & !changed_by_them | theirs.mode & changed_by_them;
    if ours.has_same_content(base) {
        return Some(Version::File(FileVersion {
            mode,
            ..theirs.clone()
        }));
    } else if theirs.has_same_content(base) || theirs.has_same_content(ours) {
        return Some(Version::File(FileVersion {
            mode,
            ..ours.clone()
        }));
    }
    let text = |file: &FileVersion| {
        Version::File(file.clone())
            .read(LARGEST_MERGED)
            .filter(|bytes| !bytes.contains(&0))
    };
    let merged = diffy::merge_bytes(&text(base)?, &text(ours)?, &text(theirs)?).ok()?;
    Some(Version::of_bytes(merged, mode))
}
