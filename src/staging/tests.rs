use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use super::diff::{Version, render};
use super::*;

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
    assert_eq!(
        manifest.0[std::ffi::OsStr::new("a/b")],
        Node::Folder { mode: 0 }
    );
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
