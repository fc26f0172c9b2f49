//! The closed list of endpoints that a route serves.

use serde_json::json;

use super::Format;
use crate::policy::inference::Api;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A chat model is given text and answers.
    Generate(Format),
    /// A chat model is given text, and nothing that an agent acts on comes back.
    Count,
    Embed,
    ListModels,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub api: Api,
    pub kind: Kind,
    /// The path as the provider's public API spells it.
    pub path: String,
}

const POSTS: [(&str, Api, Kind); 7] = [
    (
        "/messages",
        Api::Anthropic,
        Kind::Generate(Format::Messages),
    ),
    ("/messages/count_tokens", Api::Anthropic, Kind::Count),
    (
        "/chat/completions",
        Api::Openai,
        Kind::Generate(Format::Chat),
    ),
    ("/responses", Api::Openai, Kind::Generate(Format::Responses)),
    (
        "/responses/compact",
        Api::Openai,
        Kind::Generate(Format::Responses),
    ),
    ("/responses/input_tokens", Api::Openai, Kind::Count),
    ("/embeddings", Api::Openai, Kind::Embed),
];

impl Endpoint {
    /// `likely` settles `/v1/models`, which every provider has.
    pub fn of(method: &str, path: &str, likely: Api) -> Option<Self> {
        // Clients differ on whether a base URL includes the version.
        let tail = ["/v1/v1", "/v1", "/v1beta", "/v1alpha", "/backend-api/codex"]
            .iter()
            .find_map(|prefix| {
                path.strip_prefix(prefix)
                    .filter(|tail| tail.starts_with('/'))
            })
            .unwrap_or(path);
        let versioned = |api| match api {
            Api::Gemini if tail.len() < path.len() => path.to_owned(),
            Api::Gemini => format!("/v1beta{tail}"),
            _ => format!("/v1{tail}"),
        };
        let model = tail
            .strip_prefix("/models/")
            .filter(|name| is_model_name(name));
        let (api, kind) = match method {
            "GET" if tail == "/models" || model.is_some() => (
                if path.starts_with("/v1beta/") {
                    Api::Gemini
                } else {
                    likely
                },
                Kind::ListModels,
            ),
            "POST" => match (path.strip_prefix("/v1internal:"), model) {
                (Some(verb), _) => {
                    return Some(Self {
                        api: Api::Gemini,
                        kind: gemini_verb(verb)?,
                        path: path.into(),
                    });
                }
                (_, Some(model)) => (Api::Gemini, gemini_verb(model.rsplit_once(':')?.1)?),
                _ => POSTS
                    .iter()
                    .find(|(known, ..)| *known == tail)
                    .map(|&(_, api, kind)| (api, kind))?,
            },
            _ => return None,
        };
        Some(Self {
            api,
            kind,
            path: versioned(api),
        })
    }

    /// Gemini names the model in the path. The others name it in the body.
    pub fn use_model(&mut self, model: &str) {
        if let Some((version, rest)) = self.path.split_once("/models/")
            && let Some((_, verb)) = rest.rsplit_once(':')
            && matches!(self.kind, Kind::Generate(_) | Kind::Count)
        {
            self.path = format!(
                "{version}/models/{}:{verb}",
                model.trim_start_matches("models/")
            );
        }
    }
}

/// Nothing that a server could decode or resolve into another path.
fn is_model_name(name: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:@".contains(&byte);
    name.split('/').all(|part| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.bytes().all(plain)
    })
}

fn gemini_verb(verb: &str) -> Option<Kind> {
    match verb {
        "generateContent" | "streamGenerateContent" => Some(Kind::Generate(Format::Gemini)),
        "countTokens" => Some(Kind::Count),
        "embedContent" | "batchEmbedContents" => Some(Kind::Embed),
        _ => None,
    }
}

/// An error as the provider would word it, so that its SDK shows the message.
pub fn error_body(api: Api, status: u16, message: &str) -> String {
    let (kind, code) = match status {
        403 => ("permission_error", "PERMISSION_DENIED"),
        413 => ("request_too_large", "INVALID_ARGUMENT"),
        500.. => ("api_error", "UNAVAILABLE"),
        _ => ("invalid_request_error", "INVALID_ARGUMENT"),
    };
    match api {
        Api::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        Api::Openai => {
            json!({"error": {"type": kind, "message": message, "param": null, "code": "nemogate"}})
        }
        Api::Gemini => json!({"error": {"code": status, "message": message, "status": code}}),
    }
    .to_string()
}

/// An error in the middle of a stream.
pub fn error_event(api: Api, message: &str) -> String {
    let name = if api == Api::Anthropic {
        "event: error\n"
    } else {
        ""
    };
    format!("{name}data: {}\n\n", error_body(api, 502, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_endpoint_give_one_path() {
        for path in [
            "/v1/responses",
            "/responses",
            "/v1/v1/responses",
            "/backend-api/codex/responses",
        ] {
            assert_eq!(
                Endpoint::of("POST", path, Api::Anthropic).unwrap().path,
                "/v1/responses"
            );
        }
    }

    #[test]
    fn nothing_else_passes_for_a_known_endpoint() {
        for (method, path) in [
            ("POST", "/v1/files"),
            ("POST", "/v1/messages/batches"),
            ("POST", "/upload/v1beta/files"),
            ("POST", "/v1beta/models/../files:generateContent"),
            ("POST", "/v1beta/models/m:batchGenerateContent"),
            ("GET", "/v1/models/../files"),
            ("GET", "/v1/models/%2e%2e/files"),
            ("GET", "/v1/responses"),
            ("DELETE", "/v1/models/tuned"),
        ] {
            assert_eq!(
                Endpoint::of(method, path, Api::Openai),
                None,
                "{method} {path}"
            );
        }
    }
}
