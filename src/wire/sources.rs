//! Whose words a text in a request is. The agent writes the roles, so this tells a well-meaning
//! agent's prompts from its tools' results, and promises nothing against a hostile one.

use super::json::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The operator's words, the agent's own prompt, and what the model said earlier.
    Conversation,
    /// The description of a tool, or a setting. It speaks to the model by its nature.
    Definition,
    /// A tool's result, an attachment, a message from a chat channel, and any block not known yet.
    Untrusted,
}

impl Source {
    /// Of the member `name` of a request. `user` is the source of the user role.
    pub(super) fn at_top(name: &str, user: Self) -> Self {
        match name {
            "system" | "instructions" | "systeminstruction" | "prediction" | "stop"
            | "stopsequences" | "metadata" => Self::Conversation,
            "messages" | "input" | "contents" | "prompt" | "content" | "requests" => user,
            "documents" => Self::Untrusted,
            _ => Self::Definition,
        }
    }

    /// Of one entry of a history.
    pub(super) fn of_message(message: Node, user: Self) -> Self {
        let kind = message.string("type");
        match (&*message.string("role"), &*kind) {
            ("assistant" | "model" | "system" | "developer", _) => Self::Conversation,
            ("user", _) | ("", "" | "message") => user,
            ("", "reasoning" | "compaction" | "program") => Self::Conversation,
            // These carry their own results.
            ("", "mcp_call" | "file_search_call" | "code_interpreter_call") => Self::Untrusted,
            ("", kind) if kind.ends_with("_call") => Self::Conversation,
            _ => Self::Untrusted,
        }
    }

    /// Of a block or part inside a message of this source.
    pub(super) fn of_block(self, block: Node) -> Self {
        let is_own = match &*block.string("type") {
            "" => !block.members().any(|(key, _)| {
                matches!(
                    &*key.name(),
                    "functionresponse" | "inlinedata" | "codeexecutionresult"
                )
            }),
            "tool_addition" => return Self::Definition,
            "text" | "input_text" | "output_text" | "refusal" | "thinking" | "reasoning_text"
            | "redacted_thinking" | "connector_text" | "compaction" => true,
            kind => kind.ends_with("tool_use"),
        };
        if is_own { self } else { Self::Untrusted }
    }
}
