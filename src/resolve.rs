//! Path lookup that remembers each symlink on the way, because it matters who could have made it.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use nix::unistd::{AccessFlags, access};

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

#[derive(Clone, Debug)]
pub struct Resolved {
    /// Absolute, with no symlink, `.` or `..` in it.
    pub real: PathBuf,
    pub links: Vec<Link>,
    pub exists: bool,
}

#[derive(Clone, Debug)]
pub struct Link {
    pub at: PathBuf,
    pub target: PathBuf,
}

/// Resolves an absolute path. Parts that do not exist are taken as written.
pub fn resolve(path: &Path) -> io::Result<Resolved> {
    resolve_with(path, |at| match fs::read_link(at) {
        Ok(target) => Ok(Found::Link(target)),
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(Found::Plain),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied
            ) =>
        {
            Ok(Found::Nothing)
        }
        Err(error) => Err(error),
    })
}

pub enum Found {
    Link(PathBuf),
    Plain,
    Nothing,
}

pub fn resolve_with(
    path: &Path,
    look: impl Fn(&Path) -> io::Result<Found>,
) -> io::Result<Resolved> {
    let mut resolved = Resolved {
        real: "/".into(),
        links: Vec::new(),
        exists: true,
    };
    follow(&mut resolved, path, &look)?;
    Ok(resolved)
}

fn follow(
    resolved: &mut Resolved,
    path: &Path,
    look: &impl Fn(&Path) -> io::Result<Found>,
) -> io::Result<()> {
    for part in path.components() {
        match part {
            Component::ParentDir => drop(resolved.real.pop()),
            Component::CurDir => {}
            Component::RootDir | Component::Prefix(_) => resolved.real = "/".into(),
            Component::Normal(name) => {
                resolved.real.push(name);
                match look(&resolved.real)? {
                    Found::Plain => {}
                    Found::Nothing => resolved.exists = false,
                    Found::Link(_) if resolved.links.len() == MOST_LINKS => {
                        return Err(nix::Error::ELOOP.into());
                    }
                    Found::Link(target) => {
                        resolved.links.push(Link {
                            at: resolved.real.clone(),
                            target: target.clone(),
                        });
                        resolved.real.pop();
                        follow(resolved, &target, look)?;
                    }
                }
            }
        }
    }
    Ok(())
}

impl Resolved {
    /// Whether the file, or a link that leads to it, is under `folder`.
    pub fn passes_through(&self, folder: &Path) -> bool {
        self.real.starts_with(folder) || self.links.iter().any(|link| link.at.starts_with(folder))
    }
}

/// Where a shell would find a program.
pub fn find_program(program: &Path, cwd: &Path, search_path: &OsStr) -> io::Result<PathBuf> {
    let is_path = program.as_os_str().as_bytes().contains(&b'/');
    let mut reason = ErrorKind::NotFound;
    for folder in std::env::split_paths(if is_path { OsStr::new("") } else { search_path }) {
        let path = cwd.join(folder).join(program);
        match path.metadata() {
            Ok(found) if found.is_file() && access(&path, AccessFlags::X_OK).is_ok() => {
                return Ok(path);
            }
            Ok(found) if found.is_file() || is_path => reason = ErrorKind::PermissionDenied,
            _ => {}
        }
    }
    Err(reason.into())
}
