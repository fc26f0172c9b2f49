//! Keeps logins and keys out of a folder that is migrated from the host.

use std::path::Path;

use serde_json::Value;

use crate::rails::{Secrets, secret_values};
use crate::workspace::Rulebook;

const REMOVED: &str = "[removed by nemogate]";
/// A name with one of these words in it.
const TELLING_WORDS: &str = "accounts apikey auth authorization bearer cookie cookies credential credentials creds \
    key keys oauth passwd password pat secret secrets token tokens";
const KEY_ENDINGS: [&str; 7] = ["gpg", "jks", "kdbx", "key", "p12", "pem", "pfx"];
const SETTINGS_ENDINGS: [&str; 8] = ["cfg", "conf", "env", "ini", "jsonc", "toml", "yaml", "yml"];
/// Prose and code about credentials are not credentials.
const WORK_ENDINGS: [&str; 7] = ["js", "md", "mjs", "py", "rs", "sh", "ts"];

fn ends_in(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|ending| {
        endings
            .iter()
            .any(|listed| ending.eq_ignore_ascii_case(listed))
    })
}

/// Splits `primaryApiKey` and `ACCESS_TOKEN` alike.
fn is_telling(name: &str) -> bool {
    let mut spaced = String::new();
    for (before, letter) in " ".chars().chain(name.chars()).zip(name.chars()) {
        spaced.extend((before.is_lowercase() && letter.is_uppercase()).then_some(' '));
        spaced.push(letter.to_ascii_lowercase());
    }
    spaced
        .split(|c: char| !c.is_ascii_alphabetic())
        .any(|word| TELLING_WORDS.split(' ').any(|telling| telling == word))
}

/// Whether a file is a store of credentials by its name, as `.credentials.json` and `auth.json` are.
pub fn is_store(book: &Rulebook, path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let in_store = path.iter().any(|folder| {
        [".aws", ".gnupg", ".ssh", "credentials", "secrets"]
            .iter()
            .any(|store| folder == *store)
    });
    in_store
        || book.names_a_secret(path)
        || ends_in(path, &KEY_ENDINGS)
        || (is_telling(&name.to_string_lossy()) && !ends_in(path, &WORK_ENDINGS))
}

/// The text without its credentials, or `None` if it has none.
pub fn scrub(path: &Path, text: &str, shapes: &Secrets) -> Option<String> {
    let mut clean = text.to_owned();
    let is_json = ends_in(path, &["json"]) || path.to_string_lossy().contains(".json.");
    match is_json.then(|| serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}'))) {
        Some(Ok(mut json)) => {
            if remove_secret_fields(&mut json) {
                clean = format!("{json:#}\n");
            }
        }
        None if !ends_in(path, &SETTINGS_ENDINGS) => {}
        _ => secret_values(text)
            .iter()
            .for_each(|value| clean = clean.replace(value, REMOVED)),
    }
    let (mut kept, mut from) = (String::with_capacity(clean.len()), 0);
    for hit in shapes.find(&clean) {
        kept.extend([
            clean.get(from..hit.range.start).unwrap_or_default(),
            REMOVED,
        ]);
        from = hit.range.end;
    }
    kept.push_str(clean.get(from..).unwrap_or_default());
    (kept != text).then_some(kept)
}

fn remove_secret_fields(json: &mut Value) -> bool {
    match json {
        Value::Array(items) => {
            items
                .iter_mut()
                .map(remove_secret_fields)
                .filter(|removed| *removed)
                .count()
                > 0
        }
        Value::Object(fields) => {
            let before = fields.len();
            // A short value is a choice, such as a key binding.
            fields.retain(|name, value| {
                !(is_telling(name) && value.as_str().is_some_and(|value| value.len() >= 8))
            });
            fields
                .values_mut()
                .map(remove_secret_fields)
                .filter(|removed| *removed)
                .count()
                > 0
                || fields.len() < before
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_agents_login_is_a_store_and_its_work_is_not() {
        for path in [
            ".credentials.json",
            "auth.json",
            "oauth_creds.json",
            "google_accounts.json",
            "mcp-oauth-tokens.json",
            ".env",
            "a/tls.pem",
        ] {
            assert!(
                is_store(&Rulebook::built_in().unwrap(), path.as_ref()),
                "{path}"
            );
        }
        for path in [
            "settings.json",
            "keybindings.json",
            "config.toml",
            "skills/auth/SKILL.md",
            "hooks/check-secrets.py",
        ] {
            assert!(
                !is_store(&Rulebook::built_in().unwrap(), path.as_ref()),
                "{path}"
            );
        }
    }
}
