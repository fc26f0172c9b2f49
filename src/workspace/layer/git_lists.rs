//! What git is told about the layer, in its lists of patterns.
//!
//! | List | Who reads it | What it keeps from happening |
//! |---|---|---|
//! | sparse-checkout | inside | git fails to replace a mounted file, and then commits its old content |
//! | an attributes file | inside | `git stash` takes in such a file, and `git stash pop` fails on it |
//! | an ignore file | inside | `git add -A` makes a hidden secret tracked |
//! | `info/exclude` | both | `git add -A` adds a placeholder, or a file whose removal is held |

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Layer;
use super::state::GitLists;
use super::tracked::WorkTree;
use crate::digest::Digest;
use crate::git::config::Key;
use crate::git::{self, LARGEST_FILE, Settings, edit, literal_pattern};
use crate::sandbox::message::Cover;
use crate::staging::{Kind, Tree};
use crate::workspace::repositories::repository_at;
use crate::workspace::version::Version;

/// In the view. git inside includes it.
pub const GIT_CONFIG: &str = "gitconfig";
const SPARSE: &str = "info/sparse-checkout";
const EXCLUDE: &str = "info/exclude";
/// Stands on the host, to be mounted on, where a repository has no patterns. It leaves nothing out.
const SPARSE_PLACEHOLDER: &[u8] = b"# nemogate removes this file when its runs have ended\n/*\n";

impl Layer<'_> {
    pub(super) fn update_git_lists(&mut self, work_trees: &[WorkTree]) -> Result<()> {
        let mut includes = Vec::new();
        let mut all = std::collections::BTreeMap::new();
        for work_tree in work_trees {
            let mut lists = self
                .state
                .git_lists
                .get(work_tree.top.as_os_str())
                .cloned()
                .unwrap_or_default();
            self.update_excludes(work_tree, &mut lists)?;
            let mut settings = self.update_sparse_patterns(work_tree, &mut lists)?;
            settings.extend(self.pin_excluded(work_tree)?);
            settings.extend(self.ignore_secrets(work_tree)?);
            if !settings.is_empty() {
                let file = self.put_list(&work_tree.top, "config", settings)?;
                let condition = [
                    b"gitdir:".to_vec(),
                    literal_pattern(&work_tree.repository.git_dir),
                ]
                .concat();
                includes.extend(edit::section(
                    &Key::new("includeif", Some(&condition), "path"),
                    file.as_os_str().as_bytes(),
                ));
            }
            if lists != GitLists::default() {
                all.insert(work_tree.top.clone().into(), lists);
            }
        }
        if self.checkout.area.mode == crate::workspace::Mode::Live {
            self.state.git_lists = all;
            if self.has_guests() {
                self.put_if_changed(&Path::new("view").join(GIT_CONFIG), includes)?;
            }
        }
        Ok(())
    }

    fn update_excludes(&self, work_tree: &WorkTree, lists: &mut GitLists) -> Result<()> {
        let is_a_file = |path: &&Path| {
            self.checkout
                .tree
                .kind(path)
                .is_ok_and(|kind| kind == Some(Kind::File))
        };
        let paths = self
            .state
            .placeholders
            .iter()
            .map(|path| &**path)
            .chain(self.behind())
            .filter(is_a_file);
        let untracked = paths
            .filter_map(|path| work_tree.spell(path))
            .filter(|path| !work_tree.index.tracks(path));
        let lines = patterns(b"/", untracked);
        if lines == lists.excluded {
            return Ok(());
        }
        let block = |lines: &[u8]| {
            let start = format!(
                "# nemogate {}: until the held changes are answered\n",
                self.checkout.store.key
            );
            if lines.is_empty() {
                Vec::new()
            } else {
                [b"\n", start.as_bytes(), lines].concat()
            }
        };
        let common = Tree::open_resolved(&work_tree.repository.common)?;
        let mut text = common
            .read(EXCLUDE.as_ref(), LARGEST_FILE)?
            .unwrap_or_default();
        let old = block(&lists.excluded);
        if let Some(at) = memchr::memmem::find(&text, &old) {
            text.drain(at..at + old.len());
        }
        text.extend(block(&lines));
        let mode = common
            .stat(EXCLUDE.as_ref())?
            .map_or(0o644, |found| common.mode(&found));
        common.put_file(EXCLUDE.as_ref(), mode, &text[..])?;
        lists.excluded = lines;
        Ok(())
    }

    /// Gives the settings that make git inside use the patterns.
    fn update_sparse_patterns(
        &self,
        work_tree: &WorkTree,
        lists: &mut GitLists,
    ) -> Result<Vec<u8>> {
        let excluded = self
            .state
            .tracked
            .iter()
            .filter(|(_, tracked)| tracked.is_excluded);
        let mut excluded: Vec<&Path> = excluded
            .filter_map(|(path, _)| work_tree.spell(path))
            .collect();
        if excluded.is_empty() && lists.sparse.is_none() {
            return Ok(Vec::new());
        }
        let git_dir = Tree::open_resolved(&work_tree.repository.git_dir)?;
        let sparse = Path::new(SPARSE);
        let private = list_path(&work_tree.top, "sparse");
        // What the sandbox has set with `git sparse-checkout` is harmless.
        if let Some((given, ours)) = &lists.sparse
            && let Some(inside) = self.stored.read(&private, LARGEST_FILE).ok().flatten()
        {
            let ours: Vec<&[u8]> = ours.split_inclusive(|byte| *byte == b'\n').collect();
            let own = inside
                .split_inclusive(|byte| *byte == b'\n')
                .filter(|line| !ours.contains(line));
            let own: Vec<u8> = own.flatten().copied().collect();
            if own != *given && !own.is_empty() {
                git_dir.put_file(sparse, 0o644, &own[..])?;
                self.turn_sparse_checkout_on(work_tree)?;
            }
        }
        let mut on_host = git_dir.read(sparse, LARGEST_FILE)?;
        if !self.has_guests() {
            if on_host.as_deref() == Some(SPARSE_PLACEHOLDER) {
                git_dir.remove(sparse)?;
            }
            lists.sparse = None;
            return Ok(Vec::new());
        }
        if on_host.is_none() {
            git_dir.put_file(sparse, 0o644, SPARSE_PLACEHOLDER)?;
        }
        let settings = Settings::load(&self.checkout.state.home, Some(&work_tree.repository));
        if !settings.is_on("core", "sparsecheckout") {
            on_host = None;
            // With patterns in use, git clears the bit of every file that they do not leave out.
            excluded.extend(work_tree.index.skipped());
        }
        excluded.sort_unstable();
        excluded.dedup();
        let mut given = on_host.unwrap_or_else(|| b"/*\n".into());
        if !given.ends_with(b"\n") {
            given.push(b'\n');
        }
        let ours = patterns(b"!/", excluded.into_iter());
        self.put_if_changed(&private, [&given[..], &ours].concat())?;
        lists.sparse = Some((given, ours));
        let set =
            |section, name, value: &[u8]| edit::section(&Key::new(section, None, name), value);
        Ok([
            set("core", "sparsecheckout", b"true"),
            set("core", "sparsecheckoutcone", b"false"),
            set("sparse", "expectfilesoutsideofpatterns", b"true"),
        ]
        .concat())
    }

    /// git inside took it to be on already, and so has not recorded that.
    fn turn_sparse_checkout_on(&self, work_tree: &WorkTree) -> Result<()> {
        let repository = &work_tree.repository;
        let config = self
            .checkout
            .relative(&repository.common.join("config"))
            .filter(|_| repository.git_dir == repository.common);
        let Some(config) = config else { return Ok(()) };
        let Some(text) = self.checkout.tree.read(&config, LARGEST_FILE)? else {
            return Ok(());
        };
        let setting = [(
            Key::new("core", None, "sparsecheckout"),
            vec![b"true".to_vec()],
        )]
        .into();
        self.write_config(&config, &edit::apply(&text, &setting), 0o644, true)
    }

    pub(super) fn sparse_covers(&self) -> Result<Vec<Cover>> {
        let mut covers = Vec::new();
        for (top, _) in self
            .state
            .git_lists
            .iter()
            .filter(|(_, lists)| lists.sparse.is_some())
        {
            if let Some(repository) = repository_at(self.checkout.root(), top) {
                covers.push(Cover::new(
                    repository.git_dir.join(SPARSE),
                    self.through_link(&list_path(top, "sparse"))?,
                ));
            }
        }
        Ok(covers)
    }

    /// Gives the setting that makes git inside use the list.
    fn ignore_secrets(&self, work_tree: &WorkTree) -> Result<Vec<u8>> {
        let secrets = self.state.secrets.keys().chain(&self.checkout.area.hidden);
        let lines = patterns(b"/", secrets.filter_map(|path| work_tree.spell(path)));
        if lines.is_empty() || !self.has_guests() {
            return Ok(Vec::new());
        }
        self.extend_users_list(work_tree, "excludesfile", "ignore", &lines)
    }

    /// Gives the settings that make git inside read each excluded file as the index has it. A skip-worktree
    /// bit would do that too, but it would also hide the operator's edits from their own git.
    fn pin_excluded(&self, work_tree: &WorkTree) -> Result<Vec<u8>> {
        let excluded = self
            .state
            .tracked
            .iter()
            .filter(|(_, tracked)| tracked.is_excluded);
        let has_no_space = |pattern: &Vec<u8>| !pattern.iter().any(u8::is_ascii_whitespace);
        let patterns = excluded
            .filter_map(|(path, _)| work_tree.spell(path))
            .map(literal_pattern)
            .filter(has_no_space);
        let lines: Vec<u8> = patterns
            .flat_map(|pattern| [b"/", &pattern[..], b" filter=nemogate\n"].concat())
            .collect();
        if lines.is_empty() {
            return Ok(Vec::new());
        }
        let mut settings =
            self.extend_users_list(work_tree, "attributesfile", "attributes", &lines)?;
        let filter = Key::new("filter", Some(b"nemogate"), "clean");
        settings.extend(edit::section(
            &filter,
            b"git cat-file blob :0:%f 2>/dev/null || cat",
        ));
        Ok(settings)
    }

    /// Gives the value of `core.SETTING` for a list that has the user's global lines, and then these.
    fn extend_users_list(
        &self,
        work_tree: &WorkTree,
        setting: &str,
        kind: &str,
        lines: &[u8],
    ) -> Result<Vec<u8>> {
        let home = &self.checkout.state.home;
        let users = git::read_unless_planted(
            &Settings::load(home, None).user_list(home, setting, kind),
            self.visit.roots,
        );
        let file = self.put_list(&work_tree.top, kind, [&users[..], b"\n", lines].concat())?;
        Ok(edit::section(
            &Key::new("core", None, setting),
            file.as_os_str().as_bytes(),
        ))
    }

    /// Gives its path inside.
    fn put_list(&self, top: &Path, kind: &str, content: Vec<u8>) -> Result<PathBuf> {
        let path = list_path(top, kind);
        self.put_if_changed(&path, content)?;
        Ok(self.inside(&path))
    }

    fn put_if_changed(&self, path: &Path, content: Vec<u8>) -> Result<()> {
        if self
            .stored
            .read(path, LARGEST_FILE)
            .ok()
            .flatten()
            .unwrap_or_default()
            == content
        {
            return Ok(());
        }
        self.put_stored(path, Some(&Version::of_bytes(content, 0o644)))
    }
}

fn list_path(top: &Path, kind: &str) -> PathBuf {
    format!(
        "view/git/{}.{kind}",
        &Digest::of(top.as_os_str().as_bytes()).hex()[..16]
    )
    .into()
}

fn patterns<'a>(prefix: &[u8], paths: impl Iterator<Item = &'a Path>) -> Vec<u8> {
    paths
        .flat_map(|path| [prefix, &literal_pattern(path), b"\n"].concat())
        .collect()
}
