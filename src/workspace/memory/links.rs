//! Where a link leads within one folder, which need not be at the path that the sandbox saw.

use std::path::{Component, Path, PathBuf};

use crate::text::OsText;

/// As the kernel has it.
const MOST_LINKS: usize = 40;

/// `path` and the result are relative to the folder, whose absolute path was one of `roots`.
/// Gives `None` for a link that leads out of it.
pub fn follow(
    path: &Path,
    roots: &[&Path],
    target_at: impl Fn(&Path) -> Option<OsText>,
) -> Option<PathBuf> {
    let mut path = path.to_owned();
    'links: for _ in 0..MOST_LINKS {
        let mut real = PathBuf::new();
        let mut components = path.components();
        while let Some(component) = components.next() {
            match component {
                Component::Normal(name) => real.push(name),
                Component::ParentDir if !real.pop() => return None,
                _ => continue,
            }
            if let Some(target) = target_at(&real) {
                let mut next = real.with_file_name("").join(&target);
                if target.is_absolute() {
                    let inside = roots.iter().find_map(|root| target.strip_prefix(root).ok());
                    next = inside?.into();
                }
                path = next.join(components.as_path());
                continue 'links;
            }
        }
        return Some(real);
    }
    None
}
