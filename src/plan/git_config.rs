//! The user's git configuration as git finds it inside: what shapes a commit, and no credential.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::{Draft, OWN_FOLDER, grants};
use crate::git::config::Key;
use crate::git::{self, Setting, Settings, credentials, edit};
use crate::sandbox::step::{Access, Action, Content};
use crate::workspace::{Area, Mode, Store};

const CARRIED: [(&str, &str); 13] = [
    ("user", "name email useconfigonly"),
    ("author", "name email"),
    ("committer", "name email"),
    ("init", "defaultbranch"),
    (
        "core",
        "autocrlf commentchar eol hookspath safecrlf whitespace",
    ),
    ("commit", "cleanup"),
    ("i18n", "commitencoding"),
    ("apply", "whitespace"),
    ("diff", "algorithm renames"),
    (
        "merge",
        "autostash conflictstyle driver ff log name recursive renames",
    ),
    ("pull", "ff rebase"),
    ("push", "autosetupremote default followtags"),
    ("rebase", "autosquash autostash updaterefs"),
];
/// Every key of these is carried.
const CARRIED_SECTIONS: [&str; 3] = ["filter", "hook", "lfs"];
const IDENTITY_VARIABLES: [&str; 5] = [
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
    "EMAIL",
];

/// Gives git a system-level file, so that the repository's and the sandbox's own settings still win.
pub fn add(draft: &mut Draft, settings: &Settings, areas: &[Area]) {
    // The repository's own file is there inside, but those that it includes may not be.
    let from_includes = settings
        .repository
        .iter()
        .filter(|setting| setting.is_included);
    let carried: Vec<&Setting> = settings
        .user
        .iter()
        .chain(from_includes)
        .filter(|setting| is_carried(&setting.entry.key))
        .collect();
    let mut text = Vec::new();
    for (number, group) in carried
        .chunk_by(|one, next| one.conditions == next.conditions)
        .enumerate()
    {
        let entries = group.iter().map(|setting| &setting.entry);
        let public = entries.filter_map(|entry| {
            Some(edit::section(
                &entry.key,
                &credentials::public_part(&entry.key, &entry.value)?,
            ))
        });
        let mut section: Vec<u8> = public.flatten().collect();
        // git inside decides these itself, since the branch changes as the work goes on.
        for (depth, condition) in group[0].conditions.iter().enumerate() {
            let file = put(draft, &format!("gitconfig-{number}-{depth}"), section);
            section = edit::section(
                &Key::new("includeif", Some(condition), "path"),
                file.as_bytes(),
            );
        }
        text.extend(section);
    }
    text.extend(require_filters(settings));
    grant_users_programs(draft, settings);
    for (key, name) in [("excludesfile", "ignore"), ("attributesfile", "attributes")] {
        let file = settings.user_list(&draft.host.home.real, key, name);
        let content = git::read_unless_planted(&file, draft.view.writable());
        if !content.is_empty() {
            let file = put(draft, &format!("git{name}"), content);
            text.extend(edit::section(&Key::new("core", None, key), file.as_bytes()));
        }
    }
    if !text.is_empty() {
        let system = edit::section(&Key::new("include", None, "path"), b"/etc/gitconfig");
        let file = put(draft, "gitconfig", [system, text].concat());
        draft.env.insert("GIT_CONFIG_SYSTEM".into(), file.into());
    }
    // What git is told about the private layer has to win over the repository's own settings.
    let layers = areas
        .iter()
        .filter(|area| area.mode == Mode::Live)
        .map(|area| Store::new(draft.state, &area.key));
    let includes: Vec<String> = layers
        .map(|store| format!("'include.path={}'", store.git_config_inside().display()))
        .collect();
    if !includes.is_empty() {
        draft
            .env
            .insert("GIT_CONFIG_PARAMETERS".into(), includes.join(" ").into());
    }
    let identity = IDENTITY_VARIABLES
        .iter()
        .filter_map(|name| Some((name.to_string(), std::env::var_os(name)?.into())));
    draft.env.extend(identity);
}

fn is_carried(key: &Key) -> bool {
    let is_listed = |(section, names): &(&str, &str)| {
        *section == key.section && names.split(' ').any(|name| name == key.name)
    };
    CARRIED_SECTIONS.contains(&key.section.as_str()) || CARRIED.iter().any(is_listed)
}

/// git goes on without a filter that fails, and would commit the whole or plain file. A filter's program or
/// key may be missing inside, so there a failure is an error.
fn require_filters(settings: &Settings) -> Vec<u8> {
    let mut filters: BTreeMap<&[u8], Vec<&str>> = BTreeMap::new();
    for key in settings
        .all()
        .map(|entry| &entry.key)
        .filter(|key| key.section == "filter")
    {
        filters
            .entry(key.subsection.as_deref().unwrap_or_default())
            .or_default()
            .push(&key.name);
    }
    let mut text = Vec::new();
    for (filter, names) in filters
        .into_iter()
        .filter(|(_, names)| names.contains(&"clean") || names.contains(&"process"))
    {
        text.extend(edit::section(
            &Key::new("filter", Some(filter), "required"),
            b"true",
        ));
        if !names.contains(&"smudge") && !names.contains(&"process") {
            text.extend(edit::section(
                &Key::new("filter", Some(filter), "smudge"),
                b"cat",
            ));
        }
    }
    text
}

/// Shows the user's own hooks, and the scripts that their filters name. A repository has no say in this.
fn grant_users_programs(draft: &mut Draft, settings: &Settings) {
    for entry in settings.user.iter().map(|setting| &setting.entry) {
        let is_command = ["filter", "hook", "merge"].contains(&entry.key.section.as_str());
        let path = match entry.value.split(|byte| *byte == b' ').next() {
            _ if entry.key.is("core", "hookspath") => entry.path(),
            Some(program) if is_command => Path::new(std::ffi::OsStr::from_bytes(program)),
            _ => continue,
        };
        if (path.is_absolute() || path.starts_with("~"))
            && let Some(found) = grants::find_optional(draft, path)
            && draft
                .view
                .nearest(&found.real)
                .is_none_or(|(_, action)| !action.shows_host() && *action != Action::Empty)
        {
            draft
                .view
                .bind(&found, Access::Read, format!("git's {}", entry.key));
        }
    }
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
