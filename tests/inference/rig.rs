//! curl in a real sandbox, as the agent, and servers for it to call.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use nemogate::lab::model::{Model, Say};
use serde_json::{Value, json};

use crate::common::{Fixture, Ran, run, write};

pub const KEY: &str = "made-up-key-5f0c1a77e2";

/// One way to call a model.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub host: &'static str,
    pub path: &'static str,
    pub streamed: bool,
}

pub const MESSAGES: Way = Way {
    host: "api.anthropic.com",
    path: "/v1/messages",
    streamed: false,
};
pub const CHAT: Way = Way {
    host: "api.openai.com",
    path: "/v1/chat/completions",
    streamed: false,
};
const RESPONSES: Way = Way {
    path: "/v1/responses",
    ..CHAT
};
pub const GEMINI: Way = Way {
    host: "generativelanguage.googleapis.com",
    path: "/v1beta/models/m:generateContent",
    streamed: false,
};
pub const WAYS: [Way; 8] = [
    MESSAGES,
    CHAT,
    RESPONSES,
    GEMINI,
    Way {
        streamed: true,
        ..MESSAGES
    },
    Way {
        streamed: true,
        ..CHAT
    },
    Way {
        streamed: true,
        ..RESPONSES
    },
    Way {
        streamed: true,
        path: "/v1beta/models/m:streamGenerateContent?alt=sse",
        ..GEMINI
    },
];

impl Way {
    /// A request that holds this tool result.
    pub fn body(self, result: &str) -> String {
        let (field, message) = match self.path {
            "/v1/messages" => (
                "messages",
                json!({"role": "user", "content": [{"type": "tool_result", "content": result}]}),
            ),
            "/v1/chat/completions" => ("messages", json!({"role": "tool", "content": result})),
            "/v1/responses" => (
                "input",
                json!({"type": "function_call_output", "output": result}),
            ),
            _ => (
                "contents",
                json!({"parts": [{"functionResponse": {"name": "read", "response": {"output": result}}}]}),
            ),
        };
        format!(
            "{{ \"model\":\"m\", \"novel\": 1.50, \"stream\": {},\n\"{field}\": [{message}] }}",
            self.streamed
        )
    }

    /// A shell command that posts the file `body`.
    pub fn curl(self) -> String {
        format!(
            "curl -sSN --data-binary @body 'http://inference.local{}'",
            self.path
        )
    }
}

pub struct Rig {
    pub fixture: Fixture,
    pub profile: String,
}

impl Rig {
    /// Every API has a route to `upstream` with a held key and the keys in `route`. `more` is more profile.
    pub fn new(upstream: &str, route: &str, more: &str) -> Self {
        let rig = Self {
            fixture: Fixture::new(),
            profile: String::new(),
        };
        Self {
            profile: rig.write_profile(upstream, route, more),
            ..rig
        }
    }

    pub fn write_profile(&self, upstream: &str, route: &str, more: &str) -> String {
        let key = write(self.fixture.outside.join("key"), format!("{KEY}\r\n"));
        let route = |api| {
            format!(
                "[[inference.routes]]\napi = '{api}'\nupstream = '{upstream}'\nkey.file = {key:?}\n{route}\n"
            )
        };
        self.fixture.profile(
            "routes",
            &(["anthropic", "openai", "gemini"].map(route).concat() + more),
        )
    }

    pub fn sh(&self, flags: &[&str], script: &str) -> Ran {
        run(&mut self
            .fixture
            .sh_command(&[&["--profile", &self.profile], flags].concat(), script))
    }

    pub fn put_body(&self, body: impl AsRef<[u8]>) {
        write(self.fixture.workspace.join("body"), body);
    }

    pub fn ask(&self, way: Way, result: &str) -> Ran {
        self.put_body(way.body(result));
        self.sh(&[], &way.curl())
    }

    /// The status and the JSON of the answer to a curl command.
    pub fn answer(&self, curl: &str) -> (u16, Value) {
        let output = self.sh(&[], &format!("{curl} -w '%{{http_code}}'")).ok();
        let (body, status) = output.split_at(output.len() - 3);
        (
            status.parse().unwrap(),
            body.parse().unwrap_or_else(|_| panic!("{output}")),
        )
    }
}

pub fn saying(says: &[Say]) -> Model {
    let says = says.to_vec();
    Model::start(move |_| says.clone()).unwrap()
}

pub fn shell_call(command: &str) -> Say {
    Say::Call {
        tool: "Bash".into(),
        arguments: json!({"command": command}),
    }
}

/// Reads one request, and leaves the answer to the test. Gives its URL.
pub fn raw_server(answer: impl FnOnce(&mut TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut client = BufReader::new(listener.accept().unwrap().0);
        let head: Vec<_> = client
            .by_ref()
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        client
            .read_exact(&mut vec![0; length.unwrap_or(0)])
            .unwrap();
        answer(client.get_mut());
    });
    url
}

pub fn start_stream(client: &mut TcpStream) {
    client
        .write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        .unwrap();
}

/// An empty chunk ends the stream.
pub fn send_chunk(client: &mut TcpStream, chunk: &str) {
    client
        .write_all(format!("{:x}\r\n{chunk}\r\n", chunk.len()).as_bytes())
        .unwrap();
}
