use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::common::{Fixture, read, run, text, write};

/// A sealed blueprint with a profile `marked`, and its digest.
fn sealed(fixture: &Fixture, version: &str) -> (PathBuf, String) {
    let folder = fixture.outside.join(version).join("team");
    fixture.nemogate(&["blueprint", "new", &text(&folder)]).ok();
    write(
        folder.join("profiles/marked.toml"),
        format!("[process]\nenv = {{ MARK = \"{version}\" }}\n"),
    );
    edit(
        &folder.join("MANIFEST"),
        "# version: 0.1.0",
        &format!("# version: {version}"),
    );
    (folder.clone(), seal(fixture, &folder))
}

fn seal(fixture: &Fixture, folder: &Path) -> String {
    fixture
        .nemogate(&["blueprint", "seal", &text(folder)])
        .ok()
        .lines()
        .last()
        .unwrap()
        .into()
}

fn edit(file: &Path, from: &str, to: &str) {
    write(file, read(file).replace(from, to));
}

#[test]
fn sha256sum_checks_all_of_a_blueprint() {
    let fixture = Fixture::new();
    let (folder, digest) = sealed(&fixture, "1.0.0");
    let checked = run(fixture
        .program("sh")
        .args([
            "-ec",
            "sha256sum --strict --quiet -c MANIFEST; sha256sum MANIFEST",
        ])
        .current_dir(&folder));
    assert_eq!(
        format!("sha256:{}", checked.ok()),
        format!("{digest}  MANIFEST")
    );
    assert_eq!(
        fixture
            .sh(
                &[
                    "--blueprint",
                    &text(&folder),
                    "--digest",
                    &digest,
                    "--profile",
                    "marked"
                ],
                "echo $MARK"
            )
            .ok(),
        "1.0.0"
    );
}

#[test]
fn a_damaged_blueprint_never_starts_the_command() {
    type Damage = fn(&Path);
    let damages: [(Damage, &str); 6] = [
        (
            |folder| edit(&folder.join("profiles/marked.toml"), "MARK", "DARK"),
            "profiles/marked.toml was changed",
        ),
        (
            |folder| fs::remove_file(folder.join("profiles/marked.toml")).unwrap(),
            "profiles/marked.toml is missing",
        ),
        (
            |folder| drop(write(folder.join("profiles/more.toml"), "")),
            "profiles/more.toml is an extra file",
        ),
        (
            |folder| symlink("strict.toml", folder.join("profiles/link.toml")).unwrap(),
            "profiles/link.toml is a symlink",
        ),
        (
            |folder| {
                nix::unistd::mkfifo(&folder.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap()
            },
            "pipe is not a regular file",
        ),
        (
            |folder| edit(&folder.join("MANIFEST"), "1.0.0", "1.0.1"),
            "not the expected",
        ),
    ];
    for (damage, cause) in damages {
        let fixture = Fixture::new();
        let (folder, digest) = sealed(&fixture, "1.0.0");
        damage(&folder);
        fixture
            .sh(
                &["--blueprint", &text(&folder), "--digest", &digest],
                "touch started",
            )
            .refused(cause);
        fixture
            .nemogate(&["blueprint", "verify", &text(&folder), "--digest", &digest])
            .refused(cause);
        assert!(!fixture.workspace.join("started").exists());
    }
}

#[test]
fn no_expected_digest_means_no_run() {
    let fixture = Fixture::new();
    let (folder, _) = sealed(&fixture, "1.0.0");
    fixture
        .sh(&["--blueprint", &text(&folder)], "touch started")
        .refused("--digest");
    fixture
        .sh(
            &["--digest", &format!("sha256:{}", "0".repeat(64))],
            "touch started",
        )
        .refused("is not that of the blueprint");
    assert!(!fixture.workspace.join("started").exists());
}

#[test]
fn a_blueprint_for_another_nemogate_is_refused() {
    let fixture = Fixture::new();
    let (folder, _) = sealed(&fixture, "1.0.0");
    edit(
        &folder.join("MANIFEST"),
        "# nemogate: >=0",
        "# nemogate: >=99",
    );
    fixture
        .sh(
            &[
                "--blueprint",
                &text(&folder),
                "--digest",
                &seal(&fixture, &folder),
            ],
            "true",
        )
        .refused("needs nemogate version >=99");
}

#[test]
fn the_highest_installed_version_that_fits_is_used() {
    let fixture = Fixture::new();
    for version in ["1.2.0", "1.10.0", "2.0.0"] {
        fixture
            .nemogate(&["blueprint", "install", &text(&sealed(&fixture, version).0)])
            .ok();
    }
    let mark = |choice| {
        fixture.sh(
            &["--blueprint", choice, "--profile", "marked"],
            "echo $MARK",
        )
    };
    assert_eq!(
        [
            mark("team").ok(),
            mark("team@^1").ok(),
            mark("team@1.2.0").ok()
        ],
        ["2.0.0", "1.10.0", "1.2.0"]
    );
    mark("team@>=3").refused("no version of blueprint team meets >=3");
    mark("other").refused("no blueprint is named");
    assert_eq!(
        fixture
            .nemogate(&["blueprint", "list", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        4
    );
}

#[test]
fn an_installed_blueprint_is_verified_at_every_run() {
    let fixture = Fixture::new();
    let (folder, digest) = sealed(&fixture, "1.0.0");
    fixture
        .nemogate(&["blueprint", "install", &text(&folder)])
        .ok();
    let installed = fixture
        .state()
        .join("blueprints")
        .join(&digest["sha256:".len()..]);
    for copy in [&installed, &folder] {
        edit(&copy.join("profiles/marked.toml"), "MARK", "DARK");
        seal(&fixture, copy);
    }
    fixture
        .sh(&["--blueprint", "team"], "true")
        .refused("not one that was installed");
    fixture
        .nemogate(&["blueprint", "install", &text(&folder)])
        .refused("already installed with other content");
}

#[test]
fn a_manifest_with_spaces_at_its_line_ends_seals_to_the_same_digest() {
    let fixture = Fixture::new();
    let (folder, digest) = sealed(&fixture, "1.0.0");
    edit(&folder.join("MANIFEST"), "\n", " \r\n");
    assert_eq!(seal(&fixture, &folder), digest);
}
