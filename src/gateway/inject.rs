//! Takes every credential that the sandbox offers out of a request, and puts the held one in.
//! The secret goes only where credentials go: anywhere else, a server might store or show it.

use std::borrow::Cow;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{
    ACCEPT_ENCODING, AUTHORIZATION, HeaderName, HeaderValue, SEC_WEBSOCKET_EXTENSIONS,
};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::secret::Secret;
use super::serve::path_and_query;
use crate::policy::credential::Credential;

fn is_credential_header(name: &str) -> bool {
    let is_telling = |word| {
        matches!(
            word,
            "authorization"
                | "authentication"
                | "auth"
                | "cookie"
                | "key"
                | "apikey"
                | "token"
                | "secret"
                | "password"
        )
    };
    name.split(['-', '_']).any(is_telling)
        && !name.ends_with("idempotency-key")
        && name != "sec-websocket-key"
}

fn is_credential_parameter(name: &str) -> bool {
    let name = name.to_ascii_lowercase().replace(['-', '_'], "");
    [
        "key",
        "apikey",
        "token",
        "accesstoken",
        "apitoken",
        "authtoken",
        "oauthtoken",
        "privatetoken",
        "auth",
        "password",
        "clientsecret",
    ]
    .contains(&name.as_str())
}

/// Each parameter's decoded name, with its whole text.
pub fn parameters(head: &Parts) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    let pairs = head
        .uri
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'));
    pairs.map(|pair| {
        (
            percent_decode_str(pair.split('=').next().unwrap_or(pair)).decode_utf8_lossy(),
            pair,
        )
    })
}

fn decode_basic(value: &str) -> Option<String> {
    let (_, encoded) = value
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()
}

fn basic(user_and_password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(user_and_password))
}

/// Whether the request carries this credential's placeholder.
pub fn offers(head: &Parts, credential: &Credential) -> bool {
    let placeholder = credential.placeholder();
    let mut values = head
        .headers
        .values()
        .filter_map(|value| value.to_str().ok());
    values.any(|value| swap(value, &placeholder, "").is_some())
        || head
            .uri
            .path_and_query()
            .is_some_and(|text| text.as_str().contains(&placeholder))
}

/// The value with the secret in it, if it is the placeholder alone, after one word, or in Basic.
fn swap(value: &str, placeholder: &str, secret: &str) -> Option<String> {
    if let Some(pair) = decode_basic(value) {
        let (user, password) = pair.split_once(':')?;
        return match (user == placeholder, password == placeholder) {
            (_, true) => Some(basic(&format!("{user}:{secret}"))),
            // Any password beside it could be someone else's token.
            (true, _) => Some(basic(&format!("{secret}:"))),
            _ => None,
        };
    }
    let before = value.strip_suffix(placeholder)?;
    let is_word = |word: &str| {
        word.len() <= 24
            && word
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    (before.is_empty() || before.strip_suffix([' ', '=']).is_some_and(is_word))
        .then(|| format!("{before}{secret}"))
}

/// With no secret, this only removes what was offered.
pub fn replace_credentials(head: &mut Parts, secret: Option<&Secret>) -> Result<()> {
    let in_header = replace_in_headers(head, secret)?;
    let placed = replace_in_uri(head, secret, in_header)?;
    let Some(secret) = secret else { return Ok(()) };
    if !placed {
        let (name, value) = match (&secret.source.header, &secret.source.user) {
            (Some(header), _) => (header.parse()?, secret.value.clone()),
            (_, Some(user)) => (AUTHORIZATION, basic(&format!("{user}:{}", secret.value))),
            _ => (AUTHORIZATION, format!("Bearer {}", secret.value)),
        };
        head.headers.insert(name, sensitive(value)?);
    }
    // An echo cannot be found in a compressed answer.
    head.headers
        .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    Ok(())
}

pub fn sensitive(value: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(value)?;
    value.set_sensitive(true);
    Ok(value)
}

fn replace_in_headers(head: &mut Parts, secret: Option<&Secret>) -> Result<bool> {
    let own = secret.and_then(|secret| secret.source.header.as_deref());
    let is_own = |name: &HeaderName| own.is_some_and(|own| own.eq_ignore_ascii_case(name.as_str()));
    let offered: Vec<_> = head
        .headers
        .keys()
        .filter(|name| is_own(name) || is_credential_header(name.as_str()))
        .cloned()
        .collect();
    let mut placed = false;
    for name in offered {
        let value = head.headers.remove(&name);
        // Object stores keep such headers, and serve them to anyone.
        let may_hold = is_own(&name) || (own.is_none() && !name.as_str().contains("meta"));
        let swapped = secret
            .filter(|_| may_hold)
            .zip(value)
            .and_then(|(secret, value)| {
                swap(value.to_str().ok()?, &secret.placeholder, &secret.value)
            });
        if let Some(swapped) = swapped {
            head.headers.insert(name, sensitive(swapped)?);
            placed = true;
        }
    }
    Ok(placed)
}

/// To some servers `key` or `password` is data to store. So a parameter gets the secret only as the
/// request's one credential, and a request that would store it has nothing to log in with.
fn replace_in_uri(head: &mut Parts, secret: Option<&Secret>, in_header: bool) -> Result<bool> {
    let path = secret.and_then(|secret| {
        let prefix = secret.source.path_prefix.as_ref()?;
        Some(format!(
            "{prefix}{}{}",
            secret.value,
            head.uri
                .path()
                .strip_prefix(prefix)?
                .strip_prefix(&secret.placeholder)?
        ))
    });
    let mut placed = in_header || path.is_some();
    if path.is_none() && !parameters(head).any(|(name, _)| is_credential_parameter(&name)) {
        return Ok(placed);
    }
    let mut kept = Vec::new();
    for (name, pair) in parameters(head) {
        if !is_credential_parameter(&name) {
            kept.push(pair.to_owned());
        } else if let Some((secret, (name, value))) = secret.zip(pair.split_once('='))
            && value == secret.placeholder
            && secret.source.header.is_none()
            && !placed
        {
            kept.push(format!("{name}={}", secret.in_url()));
            placed = true;
        }
    }
    let query = Some(kept.join("&")).filter(|query| !query.is_empty());
    head.uri = path_and_query(path.as_deref().unwrap_or(head.uri.path()), query.as_deref())?;
    Ok(placed)
}
