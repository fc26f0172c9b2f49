//! Method and path rules. Servers disagree on what a path means, so each path has two readings:
//! an allow rule must match both, and a deny rule may match either.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use anyhow::{Context, Error, Result, ensure};
use globset::{Glob, GlobBuilder, GlobMatcher};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// The path of a request, without its query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestPath {
    forwarded: String,
    /// As a careful server reads it: only `/` divides it.
    strict: String,
    /// As a careless one does: decoded first, with `\` for `/`, and without `;x` or empty segments.
    loose: String,
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl FromStr for RequestPath {
    type Err = Error;

    fn from_str(path: &str) -> Result<Self> {
        let rest = path
            .strip_prefix('/')
            .context("the path does not start with /")?;
        let mut kept = Vec::new();
        let mut segments = rest.split('/').peekable();
        while let Some(segment) = segments.next() {
            match decode(segment).as_str() {
                dots @ ("." | "..") => {
                    kept.truncate(kept.len().saturating_sub(dots.len() - 1));
                    kept.extend(segments.peek().is_none().then_some(""));
                }
                _ => kept.push(segment),
            }
        }
        let forwarded = format!("/{}", kept.join("/"));
        let (strict, loose) = (strict_reading(&forwarded), loose_reading(&forwarded));
        ensure!(
            !loose.contains(|c: char| c.is_ascii_control()),
            "the path holds a control character"
        );
        let hides_dots = loose
            .split('/')
            .any(|segment| matches!(segment.trim_end(), "." | ".."));
        ensure!(
            !hides_dots,
            "the path hides a `..` or `.` segment, which servers read in different ways"
        );
        // Where a `;x` ends would depend on when the server decodes.
        let blurred = |segment: &str| {
            decode(&decode(segment))
                .split_once(';')
                .is_some_and(|(_, x)| x.contains(['/', '\\']))
        };
        ensure!(
            strict == loose || !kept.into_iter().any(blurred),
            "the path hides a separator after a `;`"
        );
        Ok(Self {
            forwarded,
            strict,
            loose,
        })
    }
}

fn strict_reading(path: &str) -> String {
    if !path.contains('%') {
        return path.into();
    }
    path.split('/')
        .map(|segment| decode(segment).replace('/', "%2F"))
        .collect::<Vec<_>>()
        .join("/")
}

fn loose_reading(path: &str) -> String {
    // Twice, for a server behind a proxy that has decoded it already.
    let decoded = decode(&decode(path));
    let mut loose = String::with_capacity(decoded.len());
    for segment in decoded
        .split(['/', '\\'])
        .filter_map(|segment| segment.split(';').next())
    {
        if !loose.ends_with('/') {
            loose.push('/');
        }
        loose.push_str(segment);
    }
    loose
}

impl RequestPath {
    /// What is sent on: the client's own spelling, with `.` and `..` resolved.
    pub fn as_str(&self) -> &str {
        &self.forwarded
    }

    /// npm writes a scoped package as one segment, `@scope%2Fname`, and its servers read it so.
    fn differs_only_by_package_scope(&self) -> bool {
        let unscope = |part: &str| part.replacen("%2F", "/", part.starts_with('@').into());
        self.strict
            .split('/')
            .map(unscope)
            .collect::<Vec<_>>()
            .join("/")
            == self.loose
    }
}

/// What rules see of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestLine {
    pub method: String,
    pub path: RequestPath,
    /// False for GET, HEAD and OPTIONS, git fetches and GraphQL queries.
    pub writes: bool,
}

impl RequestLine {
    /// A request that is known only by its method and path.
    pub fn new(method: &str, path: &str) -> Result<Self> {
        let writes = !matches!(method, "GET" | "HEAD" | "OPTIONS");
        Ok(Self {
            method: method.into(),
            path: path.parse()?,
            writes,
        })
    }
}

/// Whether a JSON body is a GraphQL request that cannot change anything. In doubt, it can.
pub fn is_graphql_query(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Operation {
        query: String,
        #[serde(default, rename = "variables")]
        _variables: serde::de::IgnoredAny,
        #[serde(default, rename = "operationName")]
        _name: serde::de::IgnoredAny,
    }
    // Serde would also take an array, which to a server is a batch.
    body.trim_ascii_start().starts_with(b"{")
        && serde_json::from_slice(body).is_ok_and(|Operation { query, .. }| {
            !query
                .split(|c: char| !c.is_ascii_alphabetic())
                .any(|word| word.eq_ignore_ascii_case("mutation"))
        })
}

/// `METHOD /path`. The method may be `*`, or `READ` for any request that does not write. In the
/// path, `*` stays within a segment and `**` spans any number of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RequestPattern {
    method: String,
    path: String,
    /// Compiled on first use, which keeps it off the path of a launch.
    matchers: [OnceLock<Option<GlobMatcher>>; 3],
}

#[derive(Clone, Copy)]
enum Reading {
    Strict,
    Loose,
    LooseInAnyCase,
}

impl RequestPattern {
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Whether the request matches however a server reads it.
    pub fn surely_matches(&self, request: &RequestLine) -> bool {
        let path = &request.path;
        let matches = |reading, path| self.path_matches(reading, path) == Some(true);
        self.method_matches(request)
            && matches(Reading::Strict, &path.strict)
            && (path.strict == path.loose
                || path.differs_only_by_package_scope()
                || matches(Reading::Loose, &path.loose))
    }

    /// Whether some server could read the request as one that matches.
    pub fn may_match(&self, request: &RequestLine) -> bool {
        let path = &request.path;
        let matches = |reading, path| self.path_matches(reading, path) != Some(false);
        let bare = path.loose.trim_end_matches('/');
        let method = self.method_matches(request)
            || self.method.eq_ignore_ascii_case(&request.method)
            || (self.method == "GET" && request.method == "HEAD");
        method
            && (matches(Reading::LooseInAnyCase, &path.loose)
                || matches(Reading::LooseInAnyCase, bare)
                || (path.strict != path.loose && matches(Reading::Strict, &path.strict)))
    }

    fn method_matches(&self, request: &RequestLine) -> bool {
        match self.method.as_str() {
            "*" => true,
            "READ" => !request.writes,
            method => method == request.method,
        }
    }

    fn path_matches(&self, reading: Reading, path: &str) -> Option<bool> {
        if self.path == "/**" {
            return Some(true);
        }
        let compile = || self.glob(reading).ok().map(|glob| glob.compile_matcher());
        let matcher = self.matchers[reading as usize]
            .get_or_init(compile)
            .as_ref()?;
        // `/keys/**` includes `/keys` itself.
        Some(
            matcher.is_match(path)
                || (self.path.ends_with("/**") && matcher.is_match(format!("{path}/"))),
        )
    }

    fn glob(&self, reading: Reading) -> Result<Glob, globset::Error> {
        let path = match reading {
            Reading::Strict => strict_reading(&self.path),
            Reading::Loose | Reading::LooseInAnyCase => loose_reading(&self.path),
        };
        let any_case = matches!(reading, Reading::LooseInAnyCase);
        GlobBuilder::new(&path)
            .empty_alternates(true)
            .literal_separator(true)
            .backslash_escape(false)
            .case_insensitive(any_case)
            .build()
    }
}

impl FromStr for RequestPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let shape = || {
            format!(
                "{text:?} is not a request rule: write a method and a path, like \"GET /repos/**\""
            )
        };
        ensure!(
            text.len() <= 1024,
            "a request rule has at most 1024 characters"
        );
        let [method, path] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            anyhow::bail!(shape())
        };
        ensure!(
            path.starts_with('/')
                && (method == "*" || method.bytes().all(|b| b.is_ascii_alphabetic())),
            shape()
        );
        ensure!(
            !path.contains('?'),
            "{text:?} has a query, but request rules see only the path"
        );
        ensure!(
            path.matches('{').count() <= 16,
            "{text:?} has more than 16 groups in braces"
        );
        let pattern = Self {
            method: method.to_ascii_uppercase(),
            path: path.into(),
            matchers: Default::default(),
        };
        if path.contains(['[', '{', '}', '%']) {
            pattern
                .glob(Reading::Strict)
                .and(pattern.glob(Reading::Loose))?;
        }
        Ok(pattern)
    }
}

impl PartialEq for RequestPattern {
    fn eq(&self, other: &Self) -> bool {
        (&self.method, &self.path) == (&other.method, &other.path)
    }
}

impl fmt::Display for RequestPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.method, self.path)
    }
}

crate::text::stored_as_text!(RequestPattern);
