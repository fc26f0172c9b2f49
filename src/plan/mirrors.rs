//! The user's package mirrors. Only the settings that say where a mirror is reach the sandbox,
//! and only after any login has been cut from them.

use std::fs::File;
use std::path::Path;

use toml::{Table, Value};

use super::Draft;
use crate::sandbox::step::{Action, Content};
use crate::state::files;

const VARIABLES: [&str; 13] = [
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_TRUSTED_HOST",
    "UV_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "npm_config_registry",
    "NPM_CONFIG_REGISTRY",
    "YARN_NPM_REGISTRY_SERVER",
    "COREPACK_NPM_REGISTRY",
    "GOPROXY",
    "GOPRIVATE",
    "RUSTUP_DIST_SERVER",
];

pub type Filter = fn(&str) -> Option<String>;

/// Each file, under the home, with what picks the settings out of it.
pub const FILES: [(&str, Filter); 6] = [
    (".npmrc", |text| {
        settings(text, |key| {
            key == "registry" || (key.starts_with('@') && key.ends_with(":registry"))
        })
    }),
    (".config/pip/pip.conf", pip),
    (".pip/pip.conf", pip),
    (".config/go/env", |text| {
        settings(text, |key| {
            matches!(key, "GOPROXY" | "GOPRIVATE" | "GONOSUMDB")
        })
    }),
    (".cargo/config.toml", |text| {
        tables(
            text,
            &["source", "registries"],
            &["replace-with", "registry", "index", "protocol"],
        )
    }),
    (".config/uv/uv.toml", |text| {
        tables(
            text,
            &["index", "index-url", "extra-index-url"],
            &["name", "url", "default", "explicit"],
        )
    }),
];

pub fn add(draft: &mut Draft) {
    for name in VARIABLES {
        draft.env.extend(
            std::env::var(name)
                .ok()
                .map(|value| (name.into(), without_logins(&value).into())),
        );
    }
    let home = &draft.host.home.real;
    if !matches!(draft.view.nearest(home), Some((at, Action::Private | Action::Home { .. })) if at == home)
    {
        return;
    }
    for (name, filter) in FILES {
        let path = home.join(name);
        let Some(kept) = read(&path).and_then(|text| filter(text.trim_start_matches('\u{feff}')))
        else {
            continue;
        };
        if draft.view.nearest(&path).is_some_and(|(at, _)| at == home) {
            draft.view.put(
                path,
                Action::Seed(Content::Text(kept.into())),
                "your package mirror",
            );
        }
    }
}

fn read(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| File::open(path).ok()).flatten()?;
    Some(String::from_utf8_lossy(&files::read_limited(file, 1 << 20).ok()?).into_owned())
}

/// Cuts the user, password and query from each URL in a list of them.
fn without_logins(list: &str) -> String {
    let clean = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else {
            return word.to_owned();
        };
        let (rest, separator) =
            rest.split_at(rest.trim_end_matches([',', '|', ' ', '"', '\'']).len());
        // A password may hold any character, so all up to the last `@` goes, unless that starts a path segment.
        let login = rest
            .rmatch_indices('@')
            .find(|(at, _)| !rest[..*at].ends_with('/') || rest[..*at].contains(':'));
        let rest = login.map_or(rest, |(at, _)| &rest[at + 1..]);
        format!(
            "{scheme}://{}{separator}",
            rest.split(['?', '#']).next().unwrap_or_default()
        )
    };
    let mut words: Vec<String> = Vec::new();
    for piece in list.split_inclusive([',', '|', ' ']) {
        match words.last_mut() {
            Some(url) if !url.ends_with(' ') && !piece.contains("://") && list.contains('@') => {
                url.push_str(piece)
            }
            _ => words.push(piece.into()),
        }
    }
    words.iter().map(|word| clean(word)).collect()
}

fn pip(text: &str) -> Option<String> {
    settings(text, |key| {
        matches!(
            &*key.replace('_', "-"),
            "index-url" | "extra-index-url" | "trusted-host"
        )
    })
}

/// The wanted `key = value` lines, with their indented continuations and the `[sections]`.
fn settings(text: &str, wanted: impl Fn(&str) -> bool) -> Option<String> {
    let (mut kept, mut keeping, mut any) = (String::new(), false, false);
    for line in text.lines() {
        let key = line
            .split_once('=')
            .map(|(key, _)| key.trim())
            .filter(|key| !key.contains("://"));
        keeping = key.map_or(
            keeping && line.starts_with([' ', '\t']) && !line.trim_start().starts_with(['#', ';']),
            &wanted,
        );
        any |= keeping;
        if keeping || line.starts_with('[') {
            let setting = line
                .split(" #")
                .next()
                .and_then(|line| line.split(" ;").next())
                .unwrap_or(line);
            kept += &(without_logins(setting) + "\n");
        }
    }
    any.then_some(kept)
}

/// The `top` keys of a TOML file, with only the `inner` settings of the tables under them.
fn tables(text: &str, top: &[&str], inner: &[&str]) -> Option<String> {
    fn clean(value: &mut Value, inner: &[&str]) {
        match value {
            Value::String(text) => *text = without_logins(text),
            Value::Array(values) => values.iter_mut().for_each(|value| clean(value, inner)),
            Value::Table(table) => {
                table.retain(|key, value| value.is_table() || inner.contains(&key));
                table.iter_mut().for_each(|(_, value)| clean(value, inner));
            }
            _ => {}
        }
    }
    let mut file: Table = top
        .iter()
        .any(|key| text.contains(key))
        .then(|| text.parse().ok())
        .flatten()?;
    file.retain(|key, _| top.contains(&key));
    file.iter_mut().for_each(|(_, value)| clean(value, inner));
    (!file.is_empty()).then(|| file.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_cut_from_urls() {
        for (given, kept) in [
            (
                "https://u:SECRET@a.test/simple?t=SECRET",
                "https://a.test/simple",
            ),
            (
                "https://u:S,E/C@RET@a.test/ https://SECRET@b.test",
                "https://a.test/ https://b.test",
            ),
            (
                "https://u:SECRET@a.test,https://b.test|direct",
                "https://a.test,https://b.test|direct",
            ),
            (
                "@org:registry=https://a.test/@org/",
                "@org:registry=https://a.test/@org/",
            ),
        ] {
            assert_eq!(without_logins(given), kept);
        }
    }
}
