//! Which values in a file of settings, or on a command line, are secrets. A value is redacted
//! wherever it appears, so a host name or an identifier taken for one would damage good code.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::secrets::SHORTEST;
use super::tools::{among, words_of};

/// How a word in a secret's name ends, as in `PGPASSWORD` and `apikey`.
const TELLING_ENDINGS: &str = "authorization credential credentials key keys pass passphrase passwd password \
    pwd salt secret secrets token";
const TELLING_WORDS: &str = "auth bearer cookie creds pat private pw";
/// A name that ends in one of these says something about a secret, and does not hold one.
const DESCRIBING_WORDS: &str = "alg algorithm alias arn audience backend backends bucket class command dir domain \
    driver email enabled endpoint env expires expiration expiry field file format header helper host hostname \
    issuer label length lifetime limit max method min mode model name param path pattern policy port prefix provider \
    realm region scheme scope scopes server size source store strategy subject suffix table timeout tokens ttl type \
    uri url user username validators var version";
/// A value under such a name may look random and be no secret.
const PUBLIC_WORDS: &str =
    "checksum commit digest fingerprint guid hash id public publishable rev revision sha uuid";
const PLACEHOLDERS: [&str; 8] = [
    "changeme",
    "change-me",
    "change_me",
    "example",
    "placeholder",
    "xxxx",
    "your-",
    "your_",
];

type Compiled = LazyLock<Result<Regex, regex::Error>>;

/// The secret values in a file of settings: `.env`, INI, YAML, JSON or the like.
pub fn secret_values(file: &str) -> Vec<String> {
    static SETTING: Compiled = LazyLock::new(|| {
        Regex::new(
            r#"([A-Za-z0-9_.-]+)["']?[ \t]*[:=][ \t]*(?:"([^"\n]*)"|'([^'\n]*)'|([^\s{\["'][^\s,]*))"#,
        )
    });
    let settings = SETTING
        .iter()
        .flat_map(|setting| setting.captures_iter(file));
    let values = settings
        .filter_map(|found| secret_in(&found[1], found.iter().skip(2).flatten().next()?.as_str()));
    values
        .filter(|value| value.len() >= SHORTEST && !is_everyday(value))
        .map(String::from)
        .collect()
}

/// Where a command gives a value that it calls a secret: in a variable, an option, a header, a
/// URL or JSON. This is for the log, where a value too many costs nothing.
pub fn secrets_in_command(command: &str) -> Vec<Range<usize>> {
    static GIVEN: Compiled = LazyLock::new(|| {
        Regex::new(
            r#"(?xi-u)
            (?: (?: key | pass | passphrase | passwd | password | pwd | secret | token | authorization | cookie | signature )
                \\?["']? (?: = | :[\ ]* ) (?: (?:bearer|basic|token) [\ ]+ )?
              | --[a-z-]* (?: key | pass | password | secret | token ) [\ ]+
              | (?: curl [\ ] (?u:[^\n|;]*?) (?: -u | --user ) [\ ]* ["']? | :// ) (?u:[^\s:/@]*) :
              | (?: mysql (?u:[^\n|;]*?) [\ ] | sshpass [\ ]+ ) -p [\ ]?
            )
            (?u: " ([^"\n]+) " | ' ([^'\n]+) ' | \\?["']? ([^\s"'&;@\\]+) )"#,
        )
    });
    let given = GIVEN.iter().flat_map(|given| given.captures_iter(command));
    let values = given.filter_map(|found| {
        let value = found.iter().skip(1).flatten().next()?;
        // After a URL's colon stands a port, unless an `@` follows.
        let is_port = found[0].starts_with("://") && !command[value.end()..].starts_with('@');
        (!is_port && !value.as_str().starts_with('$')).then(|| value.range())
    });
    values.collect()
}

fn secret_in<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    if let Some((_, rest)) = value.split_once("://") {
        return Some(rest.rsplit_once('@')?.0.split_once(':')?.1);
    }
    let words = words_of(name);
    let last = words.last()?;
    let is_telling = |word: &String| {
        among(TELLING_WORDS, word)
            || TELLING_ENDINGS
                .split(' ')
                .any(|ending| word.ends_with(ending))
    };
    let is_secret = if among(DESCRIBING_WORDS, last) {
        false
    } else if words.iter().any(|word| among(PUBLIC_WORDS, word)) {
        // `SECRET_ID` and `PASSWORD_HASH` are secrets, and `KEY_ID` and `PUBLIC_KEY` are not.
        words.iter().any(|word| among("secret password", word))
    } else {
        words.iter().any(is_telling) || looks_random(value)
    };
    (is_secret && !points_elsewhere(value)).then(|| value.strip_prefix("Bearer ").unwrap_or(value))
}

/// A variable's name, a path, an address or a name in code.
fn points_elsewhere(value: &str) -> bool {
    let is_variable = value.contains('_')
        && value
            .bytes()
            .all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    let is_path = value.starts_with(['/', '.', '~']) && !looks_random(value);
    let is_identifier = |part: &str| {
        !part.is_empty()
            && part.len() < 32
            && part
                .bytes()
                .all(|byte| byte.is_ascii_alphabetic() || byte == b'_')
    };
    let is_dotted_name = value.contains('.') && value.split('.').all(is_identifier);
    is_variable
        || is_path
        || is_dotted_name
        || value.starts_with("${")
        || value.starts_with('{')
        || value.parse::<IpAddr>().is_ok()
}

/// A word such as "postgres", or a stand-in such as "changeme123", is in many other texts.
fn is_everyday(value: &str) -> bool {
    let lower = value.to_ascii_lowercase();
    let is_word = value.len() < 16
        && value
            .chars()
            .all(|c| c.is_ascii_lowercase() || "-_.".contains(c));
    let stem = lower.trim_end_matches(|c: char| "1234567890!".contains(c));
    let is_stock = among("admin localhost password postgres secret test", stem)
        || "1234567890".starts_with(value);
    is_word
        || is_stock
        || (!looks_random(value) && PLACEHOLDERS.iter().any(|mark| lower.starts_with(mark)))
}

fn looks_random(value: &str) -> bool {
    let changes = value
        .as_bytes()
        .windows(2)
        .filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit());
    value.len() >= 20
        && changes.count() >= 8
        && !value.contains(['.', ' '])
        && value.matches('-').count() < 3
}
