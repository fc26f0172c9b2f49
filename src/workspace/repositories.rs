//! The repositories in a snapshot, and what each tracks.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};

use super::area::parent;
use super::snapshot::{Folder, Snapshot};
use super::version::Side;
use crate::git::{self, Git, Ignores, Index, Repository, Settings};
use crate::staging::{Kind, Tree};
use crate::state::{State, files};

/// Whether git could take a folder for a repository's own.
pub fn is_git_dir(path: &Path, folder: &Folder) -> bool {
    let has = |name: &str| folder.get(name).is_some();
    path.file_name()
        .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
        || (folder
            .get("HEAD")
            .is_some_and(|head| head.kind() != Kind::Folder)
            && (has("commondir") || (has("objects") && has("refs"))))
}

impl Snapshot {
    /// The top of the work tree that a file lies in.
    pub fn top_of<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let is_top = |folder: &&Path| {
            self.folder(folder)
                .is_some_and(|folder| folder.get(".git").is_some())
        };
        parent(path).ancestors().find(is_top)
    }

    pub fn tops(&self) -> impl Iterator<Item = &Path> {
        self.folders
            .iter()
            .filter(|(_, folder)| folder.get(".git").is_some())
            .map(|(path, _)| &**path)
    }
}

pub fn repository_at(root: &Path, top: &Path) -> Option<Repository> {
    Repository::at(root.join(top).components().as_path(), root)
}

/// The indexes of an area's work trees, each read on first need.
pub struct Indexes<'a> {
    root: &'a Path,
    by_top: HashMap<PathBuf, Option<Rc<Index>>>,
}

impl<'a> Indexes<'a> {
    pub fn new(root: &'a Path) -> Self {
        Self {
            root,
            by_top: HashMap::new(),
        }
    }

    /// The index that speaks for a path, and the path as that index spells it.
    pub fn find<'p>(
        &mut self,
        snapshot: &Snapshot,
        path: &'p Path,
    ) -> Option<(Rc<Index>, &'p Path)> {
        let top = snapshot.top_of(path)?;
        if !self.by_top.contains_key(top) {
            let index =
                repository_at(self.root, top).map(|repository| Rc::new(Index::of(&repository)));
            self.by_top.insert(top.into(), index);
        }
        Some((self.by_top[top].clone()?, path.strip_prefix(top).ok()?))
    }

    pub fn tracks(&mut self, snapshot: &Snapshot, path: &Path) -> bool {
        self.find(snapshot, path)
            .is_some_and(|(index, path)| index.tracks(path))
    }
}

/// What git ignores in an area, by the lists that one side has.
pub struct IgnoreLists<'a> {
    side: Side<'a>,
    user_list: Option<Vec<u8>>,
    home: &'a Path,
    by_top: HashMap<PathBuf, Ignores<'a>>,
}

impl<'a> IgnoreLists<'a> {
    pub fn new(state: &'a State, side: Side<'a>) -> Self {
        Self {
            side,
            user_list: None,
            home: &state.home,
            by_top: HashMap::new(),
        }
    }

    /// `None` outside every work tree.
    pub fn ignores_file(&mut self, path: &Path) -> Option<bool> {
        let top = self.side.snapshot.top_of(path)?;
        Some(self.at(top).ignores_file(path.strip_prefix(top).ok()?))
    }

    /// The outermost ignored folder that `folder` is, or lies in.
    pub fn ignored_folder(&mut self, folder: &Path) -> Option<PathBuf> {
        let top = self.side.snapshot.top_of(folder)?;
        Some(
            top.join(
                self.at(top)
                    .ignored_folder(folder.strip_prefix(top).ok()?)?,
            ),
        )
    }

    fn at(&mut self, top: &Path) -> &mut Ignores<'a> {
        let Self {
            side,
            user_list,
            home,
            by_top,
        } = self;
        by_top.entry(top.into()).or_insert_with(|| {
            let user_list = user_list.get_or_insert_with(|| user_ignore_list(home));
            let side = *side;
            let top = top.to_owned();
            let own = side
                .read(&top.join(".git/info/exclude"), git::LARGEST_FILE)
                .unwrap_or_default();
            let excludes = [&user_list[..], b"\n", &own].concat();
            Ignores::new(&excludes, move |path| {
                side.read(&top.join(path), git::LARGEST_FILE)
            })
        })
    }
}

fn user_ignore_list(home: &Path) -> Vec<u8> {
    git::read(&Settings::load(home, None).user_list(home, "excludesfile", "ignore"))
        .unwrap_or_default()
}

/// A repository with the refs that one side has, and none of its configuration, so that git can be
/// asked about what a sandbox wrote. It is removed when it is dropped.
pub struct RefsView {
    pub git: Git,
    folder: PathBuf,
}

impl RefsView {
    /// `common` and `git_dir` are paths of `side`, as in a [`Repository`]. `objects` is absolute.
    pub fn new(
        state: &State,
        side: Side,
        common: &Path,
        git_dir: &Path,
        objects: &Path,
    ) -> Result<Self> {
        let folder = state
            .folder("scratch")?
            .join(format!("refs-{}", hex::encode(files::random::<8>()?)));
        let config = side
            .read(&common.join("config"), git::LARGEST_FILE)
            .unwrap_or_default();
        let entries = git::config::parse(&config).entries;
        let has = |name, value: &[u8]| {
            entries
                .iter()
                .any(|entry| entry.key.is("extensions", name) && entry.value == value)
        };
        let git = Git::bare(
            &folder,
            objects,
            has("objectformat", b"sha256"),
            has("refstorage", b"reftable"),
        )?;
        let mut view = Self { git, folder };
        view.copy(side, common, Path::new(""))?;
        if git_dir != common {
            let own = Path::new("worktrees/own");
            view.copy(side, git_dir, own)?;
            Tree::open(&view.folder)?.put_file(&own.join("commondir"), 0o600, &b"../..\n"[..])?;
            view.git = view.git.clone().with("GIT_DIR", view.folder.join(own));
        }
        Ok(view)
    }

    /// A path for a file of the caller's, which goes with the view.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    fn copy(&self, side: Side, from: &Path, to: &Path) -> Result<()> {
        let tree = Tree::open(&self.folder)?;
        let mut paths: Vec<PathBuf> = ["HEAD", "packed-refs", "shallow"]
            .map(|name| from.join(name))
            .into();
        for stored in [from.join("refs"), from.join("reftable")] {
            for (path, folder) in side.snapshot.folders_from(&stored) {
                paths.extend(folder.entries.iter().map(|entry| path.join(&entry.name)));
            }
        }
        for path in paths {
            if let Some(content) = side.read(&path, 1 << 30) {
                let inside = path
                    .strip_prefix(from)
                    .context("a ref lies outside its repository")?;
                tree.put_file(&to.join(inside), 0o600, &content[..])?;
            }
        }
        Ok(())
    }
}

impl Drop for RefsView {
    fn drop(&mut self) {
        // What stays behind is only clutter in our own state.
        let _ = files::remove_tree(&self.folder);
    }
}
