//! `filesystem_policy`. Its paths are those of a container image, and a profile's are this machine's.

use std::path::{Component, Path};

use super::document::FilesystemPolicy;
use super::findings::{Findings, Place};
use crate::policy::locked::{Filesystem, WorkspaceMode};

pub const PATH_FIELDS: [&str; 2] = ["read_only", "read_write"];
const WORKING_FOLDER: &str = "/sandbox";
/// What every sandbox has, of its own or read-only.
const WRITABLE: [&str; 7] = [
    "/tmp",
    "/var/tmp",
    "/dev/shm",
    "/dev/null",
    "/dev/zero",
    "/dev/tty",
    "/dev/pts",
];
const READABLE: [&str; 10] = [
    "/usr",
    "/etc",
    "/opt",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/proc",
    "/dev/random",
    "/dev/urandom",
];

pub fn translate(original: &FilesystemPolicy, findings: &mut Findings) -> Filesystem {
    let has_working_folder = |paths: &[String]| {
        paths
            .iter()
            .any(|path| Path::new(path) == Path::new(WORKING_FOLDER))
    };
    let mut filesystem = Filesystem::default();
    if !original.include_workdir && !has_working_folder(&original.read_write) {
        let mode = if has_working_folder(&original.read_only) {
            WorkspaceMode::Read
        } else {
            WorkspaceMode::None
        };
        filesystem.workspace = Some(mode);
    }
    let [read_only, read_write] = PATH_FIELDS;
    for (field, paths, granted, present) in [
        (
            read_only,
            &original.read_only,
            &mut filesystem.read_if_present,
            &READABLE[..],
        ),
        (read_write, &original.read_write, &mut filesystem.write, &[]),
    ] {
        for text in paths {
            let (path, place) = (Path::new(text), Place::of(text));
            let is_under = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
            if !path.is_absolute()
                || path.parent().is_none()
                || path.components().any(|it| it == Component::ParentDir)
            {
                findings.drop(
                    &place,
                    "a granted path must be absolute, below / and without `..`",
                );
            } else if is_under(&WRITABLE) || is_under(present) || path == Path::new(WORKING_FOLDER)
            {
                continue;
            } else if is_under(&[WORKING_FOLDER, "/proc", "/sys", "/dev"]) {
                findings
                    .drop(&place, "grant it by hand: a part of the workspace with `write`, a device with `devices`");
            } else if findings.accepts(
                &place,
                field,
                "meant the container's path, and would grant this machine's",
            ) {
                granted.push(path.into());
            }
        }
    }
    filesystem
}
