//! Which values in a file of settings, or on a command line, are secrets. A value is redacted
//! wherever it appears, so a host name or an identifier taken for one would damage good code.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::secrets::SHORTEST;
use super::tools::{among, words_of};

/// How a word in a secret's name ends, as in `PGPASSWORD` and `authtoken`.
const SURE_ENDINGS: &str = "apikey authorization credential credentials pass passphrase passwd password pwd salt secret token";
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

/// The shortest last part of a webhook's URL that is taken for its token.
const WEBHOOK_TOKEN: usize = 20;

type Compiled = LazyLock<Result<Regex, regex::Error>>;

/// The secret values in a file of settings: `.env`, INI, YAML, JSON or the like.
pub fn secret_values(file: &str) -> Vec<String> {
    static SETTING: Compiled = LazyLock::new(|| {
        Regex::new(
            r#"(?x) ([A-Za-z0-9_.-]+) ["']? [\ \t]*
            (?: [:=] [\ \t]* (?: "((?:[^"\\\n]|\\.)*)" | '([^'\n]*)' ) | =[\ \t]* ([^\s\["']\S*) | :[\ \t]* ([^\s{\["'][^\s,]*) )"#,
        )
    });
    let mut values = Vec::new();
    for found in SETTING
        .iter()
        .flat_map(|setting| setting.captures_iter(file))
    {
        let value = found
            .iter()
            .skip(2)
            .flatten()
            .next()
            .map_or("", |value| value.as_str());
        values.extend(secrets_in(&found[1], value.trim_end_matches(',')));
    }
    values.retain(|value| value.len() >= SHORTEST && !is_everyday(value));
    values.into_iter().map(String::from).collect()
}

/// Where a command gives a value that it calls a secret: in a variable, an option, a header, a
/// URL or JSON. This is for the log, where a value too many costs nothing.
pub fn secrets_in_command(command: &str) -> Vec<Range<usize>> {
    static GIVEN: Compiled = LazyLock::new(|| {
        Regex::new(
            r#"(?xi-u)
            (?: (?: key | pass | passphrase | passwd | password | pwd | secret | token | authorization | cookie | signature )
                (?:_[a-z0-9_]+)? \\?["']? (?: = | :[\ ]* ) (?: (?:bearer|basic|token) [\ ]+ )?
              | (?: --[a-z-]* (?: key | pass | password | secret | token ) | access_key | _authtoken | with[\ ]password ) [\ ]+
              | (?: login (?u:[^\n|;]*?) [\ ] -p | redis-cli (?u:[^\n|;]*?) [\ ] -a ) [\ ]+
              | (?: curl [\ ] (?u:[^\n|;]*?) (?: -u | --user ) [\ ]* ["']? | :// ) (?u:[^\s:/@]*) :
              | (?: mysql (?u:[^\n|;]*?) [\ ] | sshpass [\ ]+ ) -p [\ ]?
            )
            (?u: " ([^"\n]+) " | ' ([^'\n]+) ' | \\?["']? ([^\s"'&;\\]+) )"#,
        )
    });
    let given = GIVEN.iter().flat_map(|given| given.captures_iter(command));
    let values = given.filter_map(|found| {
        let value = found.iter().skip(1).flatten().next()?;
        // After a URL's colon stands a password if an `@` follows, and otherwise a port.
        let length = if found[0].starts_with("://") {
            value.as_str().rfind('@')?
        } else {
            value.len()
        };
        (!value.as_str().starts_with('$')).then(|| value.start()..value.start() + length)
    });
    values.collect()
}

fn secrets_in<'a>(name: &str, value: &'a str) -> Vec<&'a str> {
    // A connection string or a URL's query has settings of its own.
    let parts = value
        .split([';', '&', '?'])
        .filter_map(|part| part.split_once('='));
    let mut secrets: Vec<&str> = parts
        .filter(|(name, value)| is_secret(name, value))
        .map(|(_, value)| value)
        .collect();
    if let Some((_, rest)) = value.split_once("://") {
        let login = rest.rsplit_once('@').map_or("", |(login, _)| login);
        secrets.extend(login.split_once(':').map(|(_, password)| password));
        let last = rest
            .rsplit('/')
            .next()
            .filter(|last| last.len() >= WEBHOOK_TOKEN && rest.contains("hook"));
        secrets.extend(
            [login]
                .into_iter()
                .filter(|user| looks_random(user))
                .chain(last),
        );
    } else if is_secret(name, value) {
        secrets.push(value.strip_prefix("Bearer ").unwrap_or(value));
    }
    secrets
}

fn is_secret(name: &str, value: &str) -> bool {
    let words = words_of(name);
    let has = |list: &str| words.iter().any(|word| among(list, word));
    let ends_in = |list: &str| {
        words
            .iter()
            .any(|word| list.split(' ').any(|ending| word.ends_with(ending)))
    };
    let is_described = words
        .last()
        .is_some_and(|last| among(DESCRIBING_WORDS, last));
    let is_sure = ends_in(SURE_ENDINGS);
    let is_telling = is_sure || ends_in("key keys") || has(TELLING_WORDS);
    if value.starts_with("${") || value.starts_with("{{") || is_variable(value) || is_path(value) {
        false
    } else if looks_random(value) {
        is_sure || has("api") || (!has(PUBLIC_WORDS) && (is_telling || !is_described))
    } else if is_sure {
        !is_described
    } else {
        // A key may be a cache's or a table's, and then its value is a name.
        is_telling && !is_described && !has(PUBLIC_WORDS) && !is_name(value)
    }
}

fn is_variable(value: &str) -> bool {
    value.contains('_')
        && value
            .bytes()
            .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
}

/// Base64 can start with a slash too, but has no dot, and few runs of lower case.
fn is_path(value: &str) -> bool {
    let has_folder_name = value
        .split('/')
        .any(|part| part.len() >= 3 && !part.contains(char::is_uppercase));
    let starts_like_one = ["/", "./", "../", "~/"]
        .iter()
        .any(|start| value.starts_with(start));
    starts_like_one && (value.contains('.') || (has_folder_name && !looks_random(value)))
}

/// An address, or a name in code.
fn is_name(value: &str) -> bool {
    let is_identifier = |part: &str| {
        part.len() < 24
            && part
                .bytes()
                .all(|byte| byte.is_ascii_alphabetic() || byte == b'_')
    };
    value.split('.').all(is_identifier) || value.parse::<IpAddr>().is_ok()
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
