//! Which parts of a git configuration are credentials.

use std::borrow::Cow;

use super::config::{Key, parse};
use super::edit::{self, Changes};

const TELLING_WORDS: [&str; 9] = [
    "apikey",
    "cookie",
    "extraheader",
    "oauth",
    "pass",
    "privatekey",
    "secret",
    "sslkey",
    "token",
];

/// The configuration as a sandbox may see it.
pub fn removed_from(text: &[u8]) -> Vec<u8> {
    let text = &text[..parse(text).broken_at.unwrap_or(text.len())];
    let mut changes = Changes::new();
    for (key, values) in edit::values(text) {
        if are_in(&key, &values) {
            let kept = values.iter().filter_map(|value| public_part(&key, value));
            changes.insert(key.clone(), kept.map(Cow::into_owned).collect());
        }
    }
    let text = edit::apply(text, &changes);
    let lines = text.split_inclusive(|byte| *byte == b'\n');
    lines
        .flat_map(|line| without_telling_comment(line).into_owned())
        .collect()
}

/// People keep a remote's earlier address, token and all, in a comment.
fn without_telling_comment(line: &[u8]) -> Cow<'_, [u8]> {
    let Some(start) = comment_start(line) else {
        return line.into();
    };
    let (setting, comment) = line.split_at(start);
    if login_in(comment).is_none() && !is_telling(&String::from_utf8_lossy(comment)) {
        line.into()
    } else if setting.trim_ascii().is_empty() {
        Cow::default()
    } else {
        [setting.trim_ascii_end(), b"\n"].concat().into()
    }
}

fn comment_start(line: &[u8]) -> Option<usize> {
    let mut is_quoted = false;
    let mut bytes = line.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_quoted = !is_quoted,
            b'#' | b';' if !is_quoted => return Some(at),
            _ => {}
        }
    }
    None
}

pub fn are_in(key: &Key, values: &[Vec<u8>]) -> bool {
    values
        .iter()
        .any(|value| !matches!(public_part(key, value), Some(Cow::Borrowed(_))))
}

/// A value without the login in its URL; `None` if the whole entry is a credential.
pub fn public_part<'a>(key: &Key, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let subsection = key.subsection.as_deref().unwrap_or_default();
    if key.section == "credential" || is_telling(&key.name) || login_in(subsection).is_some() {
        return None;
    }
    let mut value = Cow::Borrowed(value);
    while let Some(login) = login_in(&value) {
        value.to_mut().drain(login);
    }
    Some(value)
}

fn is_telling(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    TELLING_WORDS.iter().any(|word| text.contains(word))
}

/// Where `user:password@` or `token@` stands in a URL. The user's name in an ssh address is no secret.
fn login_in(text: &[u8]) -> Option<std::ops::Range<usize>> {
    memchr::memmem::find_iter(text, b"://").find_map(|scheme_end| {
        let start = scheme_end + 3;
        let authority = text[start..].split(|byte| b"/ \t".contains(byte)).next()?;
        let login = &authority[..memchr::memrchr(b'@', authority)?];
        let is_ssh_user = text[..scheme_end].ends_with(b"ssh") && !login.contains(&b':');
        (!is_ssh_user).then(|| start..start + login.len() + 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_go_and_addresses_stay() {
        let text = "[remote \"a\"]\n\turl = https://x:SECRET@host/a\n#\turl = https://SECRET@host/a\n\tpushurl = ssh://git@host/a # was https://u:SECRET@host/a\n\
            [http \"https://host/\"]\n\textraheader = SECRET\n[url \"https://SECRET@host/\"]\n\tinsteadOf = https://host/\n\
            [credential]\n\thelper = !echo password=SECRET\n[github]\n\ttoken = SECRET\n";
        let kept = String::from_utf8(removed_from(text.as_bytes())).unwrap();
        assert_eq!(
            kept,
            "[remote \"a\"]\n\turl = https://host/a\n\tpushurl = ssh://git@host/a\n"
        );
    }
}
