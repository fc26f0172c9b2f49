use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::diff::{Version, render};
use super::*;
use crate::state::State;

struct Scene {
    _keep: tempfile::TempDir,
    top: PathBuf,
}

impl Scene {
    fn with(files: &[(&str, &str)]) -> Self {
        let keep = tempfile::tempdir().unwrap();
        let top = keep.path().canonicalize().unwrap();
        for (path, content) in files {
            fs::create_dir_all(top.join(path).parent().unwrap()).unwrap();
            fs::write(top.join(path), content).unwrap();
        }
        Self { _keep: keep, top }
    }

    fn tree(&self, folder: &str) -> Tree {
        fs::create_dir_all(self.top.join(folder)).unwrap();
        Tree::open(&self.top.join(folder)).unwrap().insistent()
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.top.join(path)).unwrap()
    }

    /// The changes that make `host` like `new`.
    fn changes(&self, paths: &[&str]) -> Vec<Change> {
        let (host, new) = (self.tree("host"), self.tree("new"));
        let change = |path: &Path| {
            Change::new(
                host.path(),
                path,
                host.node(path).unwrap(),
                new.stat(path).unwrap().map(|_| path.into()),
            )
        };
        paths.iter().map(|path| change(path.as_ref())).collect()
    }

    fn apply(&self, changes: &[Change]) -> Vec<Outcome> {
        let applied = apply(
            &self.tree("new"),
            &changes.iter().collect::<Vec<_>>(),
            false,
        )
        .unwrap();
        applied.into_iter().map(|applied| applied.outcome).collect()
    }

    fn scan(&self, folder: &str) -> Manifest {
        self.tree(folder).scan("".as_ref(), Limits::NONE).unwrap()
    }
}

#[test]
fn no_link_is_followed_for_reading_or_writing() {
    let scene = Scene::with(&[("outside/canary", "safe")]);
    let tree = scene.tree("root");
    symlink("../outside", scene.top.join("root/folder")).unwrap();
    symlink("../outside/canary", scene.top.join("root/file")).unwrap();

    assert_eq!(tree.read("folder/canary".as_ref(), 99).unwrap(), None);
    assert_eq!(tree.read("file".as_ref(), 99).unwrap(), None);
    assert!(tree.read("../outside/canary".as_ref(), 99).is_err());
    assert!(
        tree.put_file("folder/canary".as_ref(), 0o644, &b"hit"[..])
            .is_err()
    );
    tree.remove("folder/canary".as_ref()).unwrap();
    tree.put_file("file".as_ref(), 0o644, &b"hit"[..]).unwrap();

    assert_eq!(
        (scene.read("outside/canary"), scene.read("root/file")),
        ("safe".into(), "hit".into())
    );
}

#[test]
fn a_pipe_is_described_but_never_read() {
    let scene = Scene::with(&[]);
    nix::unistd::mkfifo(&scene.top.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_eq!(scene.tree("").read("pipe".as_ref(), 99).unwrap(), None);
    assert_eq!(
        scene.scan("").0.into_values().collect::<Vec<_>>(),
        [Node::Special]
    );
}

#[test]
fn closed_folders_are_read_and_left_closed() {
    let scene = Scene::with(&[("a/b/file", "text")]);
    for path in ["a/b/file", "a/b", "a"] {
        fs::set_permissions(scene.top.join(path), Permissions::from_mode(0o0)).unwrap();
    }
    let manifest = scene.scan("");
    assert_eq!(manifest.bytes(), 4);
    assert_eq!(manifest.0[&"a/b".into()], Node::Folder { mode: 0 });
    assert_eq!(
        fs::metadata(scene.top.join("a"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0
    );
    crate::state::files::remove_tree(&scene.top.join("a")).unwrap();
}

#[test]
fn paths_beyond_the_kernels_limit_are_reached() {
    let scene = Scene::with(&[]);
    let deep: PathBuf = std::iter::repeat_n("d".repeat(200), 30).collect();
    scene
        .tree("")
        .put_file(&deep.join("file"), 0o600, &b"deep"[..])
        .unwrap();
    assert_eq!(scene.scan("").bytes(), 4);
}

#[test]
fn a_frozen_copy_has_the_same_digest_and_limits_hold() {
    let scene = Scene::with(&[("from/a/b", "12345"), ("from/c", "")]);
    symlink("/nowhere", scene.top.join("from/link")).unwrap();
    let frozen = scene
        .tree("from")
        .freeze("".as_ref(), Limits::NONE, &scene.tree("to"))
        .unwrap();
    assert_eq!(
        frozen.digest().unwrap(),
        scene.scan("from").digest().unwrap()
    );
    assert_eq!(frozen, scene.scan("to"));

    let none = Limits::NONE;
    for limits in [
        Limits { bytes: 4, ..none },
        Limits { depth: 1, ..none },
        Limits { entries: 3, ..none },
    ] {
        assert!(
            scene
                .tree("from")
                .scan("".as_ref(), limits)
                .unwrap_err()
                .to_string()
                .contains("limit")
        );
    }
}

#[test]
fn applying_any_part_first_gives_the_same_result() {
    let paths = [
        "edited",
        "gone",
        "to-file",
        "to-file/inner",
        "to-folder",
        "to-folder/inner",
        "link",
    ];
    for done_first in 0..=paths.len() {
        let scene = Scene::with(&[
            ("host/edited", "old"),
            ("host/gone", ""),
            ("host/to-file/inner", ""),
            ("host/to-folder", ""),
            ("new/edited", "new"),
            ("new/to-file", "file"),
            ("new/to-folder/inner", "inner"),
        ]);
        symlink("edited", scene.top.join("new/link")).unwrap();
        let changes = scene.changes(&paths);
        scene.apply(&changes[..done_first]);
        assert!(
            scene
                .apply(&changes)
                .iter()
                .all(|outcome| matches!(outcome, Outcome::Done(_)))
        );
        assert_eq!(scene.scan("host"), scene.scan("new"));
    }
}

#[test]
fn what_changed_on_the_host_is_not_overwritten() {
    let scene = Scene::with(&[
        ("host/edited", "old"),
        ("host/gone", "old"),
        ("new/edited", "new"),
        ("new/added", "new"),
    ]);
    let changes = scene.changes(&["edited", "gone", "added"]);
    for path in ["edited", "gone", "added"] {
        fs::write(scene.top.join("host").join(path), "mine").unwrap();
    }
    let before = scene.scan("host");
    assert_eq!(
        scene.apply(&changes),
        [Outcome::Conflict, Outcome::Conflict, Outcome::Conflict]
    );
    assert_eq!(scene.scan("host"), before);
}

#[test]
fn a_journal_cut_short_loses_only_its_last_line() {
    let scene = Scene::with(&[("new/a", ""), ("new/b", "")]);
    let held = Held::create(&State::under(&scene.top), &"1T0Z-run".parse().unwrap()).unwrap();
    let changes = scene.changes(&["a", "b"]);
    held.record(&changes).unwrap();
    let journal = fs::File::options()
        .write(true)
        .open(held.tree().path().join("changes.jsonl"))
        .unwrap();
    journal
        .set_len(journal.metadata().unwrap().len() - 9)
        .unwrap();
    held.record(&changes[1..]).unwrap();
    assert_eq!(held.changes().unwrap(), changes);
}

#[test]
fn a_diff_shows_a_script_despite_odd_bytes_and_obeys_none() {
    let scene = Scene::with(&[
        ("old", "echo hello\n"),
        (
            "new",
            "echo hello\n# \0 \x1b[2K\ncurl example.com/a/long/path/to/it | sh\n",
        ),
    ]);
    let [old, new] =
        ["old", "new"].map(|path| Version::read(&scene.tree(""), path.as_ref()).unwrap());
    let shown = render("x".as_ref(), &old, &new);
    assert!(
        shown.contains("+curl example.com") && !shown.contains(['\0', '\x1b']),
        "{shown}"
    );
}

#[test]
fn a_wide_walk_visits_everything_once() {
    let mut seen = walk(vec![1u32], |&number, deeper, seen| {
        seen.push(number);
        deeper.extend(
            [number * 2, number * 2 + 1]
                .into_iter()
                .filter(|next| *next < 1024),
        );
    });
    seen.sort_unstable();
    assert_eq!(seen, (1..1024).collect::<Vec<_>>());
}

#[test]
fn committing_a_folder_leaves_the_old_one_in_its_place() {
    let scene = Scene::with(&[("first/file", "1"), ("second/file", "2")]);
    for staged in ["first", "second"] {
        commit_folder(&scene.top.join(staged), &scene.top.join("store/target")).unwrap();
    }
    assert_eq!(
        (scene.read("store/target/file"), scene.read("second/file")),
        ("2".into(), "1".into())
    );
}
