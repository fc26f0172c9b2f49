//! The configuration that git finds inside: what shapes a commit, and nothing that holds a secret
//! or names a program.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::config::quoted;
use super::includes::user_file;
use super::{Repository, Settings, read};
use crate::plan::resolve::resolve;
use crate::plan::step::{Action, Content};
use crate::plan::{Draft, OWN_FOLDER};
use crate::text::OsText;

const CARRIED: [(&str, &str); 13] = [
    ("user", "name email useconfigonly"),
    ("author", "name email"),
    ("committer", "name email"),
    ("init", "defaultbranch"),
    ("core", "autocrlf commentchar eol safecrlf whitespace"),
    ("commit", "cleanup"),
    ("i18n", "commitencoding"),
    ("apply", "whitespace"),
    ("diff", "algorithm renames"),
    ("merge", "autostash conflictstyle ff log renames"),
    ("pull", "ff rebase"),
    ("push", "default followtags"),
    ("rebase", "autosquash autostash updaterefs"),
];
const IDENTITY_VARIABLES: [&str; 5] = [
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
    "EMAIL",
];

/// Gives git a system-level file, so that the repository's and the sandbox's own settings still win.
/// `read_only` is the repository whose configuration cannot be written inside.
pub fn configure(
    draft: &mut Draft,
    settings: &Settings,
    read_only: Option<&Repository>,
    hidden: &[&OsText],
) {
    let mut text = Vec::new();
    for entry in settings.all().filter(|entry| entry.subsection.is_none()) {
        if CARRIED.iter().any(|(section, names)| {
            *section == entry.section && names.split(' ').any(|n| n == entry.name)
        }) {
            set(
                &mut text,
                entry.section.as_bytes(),
                &entry.name,
                &entry.value,
            );
        }
    }
    // Once `git add -A` had made a hidden secret tracked, the host's next commit would hold its content.
    let ignored = hidden
        .iter()
        .flat_map(|path| [b"\n/".to_vec(), literal_pattern(path), b"\n".to_vec()].concat())
        .collect();
    for (key, name, ours) in [
        ("excludesfile", "ignore", ignored),
        ("attributesfile", "attributes", Vec::new()),
    ] {
        let content = [
            user_list(draft, settings, key, name).unwrap_or_default(),
            ours,
        ]
        .concat();
        if !content.is_empty() {
            set(
                &mut text,
                b"core",
                key,
                put(draft, &format!("git{name}"), content).as_bytes(),
            );
        }
    }
    if let Some(repository) = read_only {
        // Recording an upstream would fail half-way through `git switch`, and `git push` must do without one.
        let mut untracking =
            b"[branch]\n\tautosetupmerge = false\n[push]\n\tautosetupremote = false\n".to_vec();
        if settings
            .get("push", "default")
            .is_none_or(|entry| entry.value == b"simple")
        {
            set(&mut untracking, b"push", "default", b"current");
        }
        let file = put(draft, "gitconfig-guarded", untracking);
        let condition = [b"gitdir:".to_vec(), literal_pattern(&repository.git_dir)].concat();
        set(
            &mut text,
            &[b"includeIf ", &quoted(&condition)[..]].concat(),
            "path",
            file.as_bytes(),
        );
    }
    if !text.is_empty() {
        let file = put(
            draft,
            "gitconfig",
            [b"[include]\n\tpath = /etc/gitconfig\n", &text[..]].concat(),
        );
        draft.env.insert("GIT_CONFIG_SYSTEM".into(), file.into());
    }
    draft.env.extend(
        IDENTITY_VARIABLES
            .iter()
            .filter_map(|name| Some((name.to_string(), std::env::var_os(name)?.into()))),
    );
}

/// A pattern of git's that matches this path.
fn literal_pattern(path: &Path) -> Vec<u8> {
    let escaped = path
        .as_os_str()
        .as_bytes()
        .iter()
        .flat_map(|&byte| match byte {
            b'\n' => vec![b'?'],
            b'*' | b'?' | b'[' | b'\\' => vec![b'\\', byte],
            _ => vec![byte],
        });
    escaped.collect()
}

fn set(text: &mut Vec<u8>, header: &[u8], name: &str, value: &[u8]) {
    text.extend(
        [
            b"[",
            header,
            b"]\n\t",
            name.as_bytes(),
            b" = ",
            &quoted(value),
            b"\n",
        ]
        .concat(),
    );
}

fn put(draft: &mut Draft, name: &str, content: Vec<u8>) -> String {
    let path = format!("{OWN_FOLDER}/{name}");
    draft.view.put(
        &path,
        Action::File(Content::Text(OsString::from_vec(content).into())),
        "git's settings",
    );
    path
}

/// The user's own list of ignored names or of attributes. A repository has no say in which file that is.
fn user_list(draft: &Draft, settings: &Settings, key: &str, default: &str) -> Option<Vec<u8>> {
    let named = settings.user.iter().rfind(|entry| entry.is("core", key));
    let file = named.map_or_else(
        || user_file(draft.host, default),
        |e| draft.host.git_path(e.path(), Path::new("/")),
    );
    let content = read(&file)?;
    let through_sandbox = resolve(&file)
        .ok()?
        .links
        .iter()
        .any(|link| draft.view.is_writable(&link.at));
    (!through_sandbox).then_some(content)
}
