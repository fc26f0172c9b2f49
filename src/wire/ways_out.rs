//! Parts of a request that make the provider reach out on the agent's behalf, past the gateway.

use super::json::Node;
use crate::policy::inference::Api;

/// Named by the word that allows it in a route's `allow` list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WayOut(pub String);

/// Tool types that the agent runs itself, and so pass the action rail.
const AGENT_TOOLS: [&str; 13] = [
    "custom",
    "function",
    "namespace",
    "bash",
    "text_editor",
    "memory",
    "computer",
    "computer_use_preview",
    "local_shell",
    "apply_patch",
    "tool_search",
    "tool_search_tool_regex",
    "tool_search_tool_bm25",
];

/// The provider-side features that one entry of a `tools` list turns on.
pub fn of_tool(api: Api, tool: Node) -> Vec<WayOut> {
    if api == Api::Gemini {
        let local = |key: Node| matches!(&*key.name(), "functiondeclarations" | "computeruse");
        let remote = tool
            .members()
            .filter(|&(key, value)| !local(key) && value.is_set());
        return remote
            .map(|(key, _)| WayOut(key.text().unwrap_or_default().into()))
            .collect();
    }
    let hosted = tool
        .all("environment")
        .any(|place| place.has("type", |kind| kind != "local"));
    let kinds = tool
        .all("type")
        .filter(|kind| kind.is_set())
        .map(|kind| kind.text().unwrap_or_default());
    kinds
        .map(|kind| without_date(&kind).to_owned())
        .filter(|kind| {
            if kind == "shell" {
                hosted
            } else {
                !AGENT_TOOLS.contains(&kind.as_str())
            }
        })
        .map(WayOut)
        .collect()
}

/// `web_search_20250305` is allowed as `web_search`.
fn without_date(kind: &str) -> &str {
    kind.rsplit_once("_20")
        .filter(|(_, date)| !date.contains(char::is_alphabetic))
        .map_or(kind, |(name, _)| name)
}

/// The feature that the member `name` of a request, at its top or within, turns on.
pub fn of_member(name: &str, value: Node, at_top: bool) -> Option<WayOut> {
    let remote = |url: &str| !url.starts_with("data:");
    let by_url = || value.text().is_some_and(|url| remote(&url)) || value.has("url", remote);
    let searches = |model: &str| {
        ["-search", "deep-research", ":online"]
            .iter()
            .any(|mark| model.contains(mark))
    };
    let feature = match name {
        "imageurl" | "fileurl" | "videourl" | "audiourl" | "fileuri" if by_url() => "url_content",
        // Some providers take a URL where others take a file's bytes or id.
        "filedata" | "fileid"
            if value
                .text()
                .is_some_and(|text| remote(&text) && text.contains(':')) =>
        {
            "url_content"
        }
        "source" if value.has("type", |kind| kind == "url") => "url_content",
        "mcpservers" => "mcp",
        "websearchoptions" | "searchparameters" | "plugins" if at_top => "web_search",
        "model" if at_top && value.text().is_some_and(|model| searches(&model)) => "web_search",
        "container" if at_top => "code_execution",
        // It may bring tools of its own.
        "prompt" if at_top && value.is_object() => "stored_prompt",
        _ => return None,
    };
    value.is_set().then(|| WayOut(feature.into()))
}
