//! Parts of a request that make the provider reach out on the agent's behalf, past the gateway.

use super::json::Node;
use crate::policy::inference::Api;

/// Named by the word that allows it in a route's `allow` list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WayOut(pub String);

/// Tool types that the agent runs itself, and so pass the action rail, or that reach nothing.
const AGENT_TOOLS: [&str; 18] = [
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
    "computer_toolset",
    "browser_toolset",
    "wait",
    "clock",
    "video_read",
];

/// Tool types that are known for what they are wherever they stand. In a list of tools, any type
/// that is not the agent's counts.
const PROVIDER_TOOLS: [&str; 11] = [
    "advisor",
    "code_execution",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "mcp_toolset",
    "web_fetch",
    "web_search",
    "web_search_preview",
    "x_search",
];

/// Members that hold words for the model, even if those words are one URL.
const WORDS: [&str; 26] = [
    "query",
    "summary",
    "arguments",
    "citedtext",
    "code",
    "content",
    "context",
    "description",
    "error",
    "filename",
    "input",
    "instructions",
    "name",
    "output",
    "prompt",
    "reasoning",
    "reasoningcontent",
    "refusal",
    "stderr",
    "stdout",
    "stop",
    "stopsequences",
    "system",
    "text",
    "thinking",
    "title",
];

/// Whether a URL under this member, at any depth, only says where something came from, or belongs
/// to a tool that is judged as a whole.
pub fn only_names_urls(name: &str) -> bool {
    matches!(
        name,
        "annotations"
            | "citations"
            | "sources"
            | "tabs"
            | "statechanges"
            | "queries"
            | "tools"
            | "definition"
            | "mcpservers"
    )
}

/// A string that the provider may fetch: a URL by itself, under any name but those of words.
pub fn of_string(name: &str, parent_type: impl FnOnce() -> String, value: Node) -> Option<WayOut> {
    if WORDS.contains(&name) || name.starts_with('$') {
        return None;
    }
    let text = value.text()?;
    let text = text.trim();
    let (scheme, _) = text[..text.floor_char_boundary(16)].split_once("://")?;
    let is_url = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_inert = match &*parent_type() {
        "text" => name == "data",
        "search_result" | "web_search_result" | "web_fetch_result" => {
            matches!(name, "url" | "source")
        }
        _ => false,
    };
    (is_url && !is_inert).then(|| WayOut("url_content".into()))
}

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
    let hosted = is_hosted(tool);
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

fn is_hosted(tool: Node) -> bool {
    tool.all("environment")
        .any(|place| place.has("type", |kind| kind != "local"))
}

/// The provider-side tool that an object with this `type` declares, wherever it stands.
pub fn of_type(kind: Node) -> Option<WayOut> {
    let kind = kind.text()?;
    let kind = without_date(&kind);
    let is_way_out = PROVIDER_TOOLS.contains(&kind);
    is_way_out.then(|| WayOut(kind.into()))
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
        "imageurl" | "fileurl" | "videourl" | "audiourl" | "documenturl" | "fileuri"
            if by_url() =>
        {
            "url_content"
        }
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
