//! The console's server. `scripts/check_console.py` tries its page in a browser.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::common::{Fixture, Running, run};
use crate::publisher::{NAME, Publisher};

struct Console<'a> {
    host: &'a Fixture,
    _running: Running,
    origin: String,
    query: String,
}

impl<'a> Console<'a> {
    fn open(host: &'a Fixture) -> Self {
        let mut running = Running::spawn(&mut host.command(&["console"]));
        let url = BufReader::new(running.child().stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let (origin, query) = url.split_once("/?").unwrap();
        Self {
            host,
            _running: running,
            origin: origin.into(),
            query: query.into(),
        }
    }

    /// The status, and the body.
    fn fetch(&self, path: &str, options: &[&str]) -> (String, String) {
        let url = format!("{}{}", self.origin, path.replace("TOKEN", &self.query));
        let mut body = run(self
            .host
            .program("curl")
            .args(["-s", "-w", "%{http_code}", &url])
            .args(options))
        .ok();
        (body.split_off(body.len() - 3), body)
    }

    fn view(&self, panel: &str) -> Value {
        serde_json::from_str::<Value>(&self.fetch("/view?TOKEN", &[]).1).unwrap()[panel]["view"]
            .take()
    }
}

#[test]
fn console_answers_only_with_its_token_host_and_origin() {
    let publisher = Publisher::new("");
    let (_sandbox, console) = (publisher.start(), Console::open(&publisher.host));
    let id = publisher.propose("ask", &["publish", "file=a"]);
    let (approve, own) = (
        json!({ "id": id, "reply": { "approve": "once" } }).to_string(),
        format!("Origin: {}", console.origin),
    );
    assert!(
        console.origin.starts_with("http://127.0.0.1:")
            && console.query != Console::open(&publisher.host).query
    );
    for (path, options) in [
        ("/", &[][..]),
        ("/view?token=", &[]),
        ("/view?TOKEN0", &[]),
        ("/?TOKEN", &["-H", "Host: rebound.test"]),
        ("/view?TOKEN", &["-H", "Origin: http://127.0.0.1:1"]),
        ("/act?panel=queue", &["-d", &approve, "-H", &own]),
        ("/act?panel=queue&TOKEN", &["-d", &approve]),
        (
            "/act?panel=queue&TOKEN",
            &["-d", &approve, "-H", "Origin: null"],
        ),
    ] {
        assert_eq!(console.fetch(path, options).0, "403", "{path} {options:?}");
    }
    assert_eq!(console.view("queue")[0]["id"], *id);
    assert_eq!(console.fetch("/?TOKEN", &[]).0, "200");

    assert_eq!(
        console
            .fetch("/act?panel=queue&TOKEN", &["-d", &approve, "-H", &own])
            .0,
        "200"
    );
    assert!(
        publisher.execute(&id, "succeeded", "")["grant"]["by"]
            .as_str()
            .unwrap()
            .contains("console")
    );
    assert_eq!(console.view("receipts")[0]["signed"], true);
    assert_eq!(
        console.view("activity")[0]["subject"],
        "action publish file=a"
    );
    let sandbox = &console.view("sandboxes")[0];
    assert!(
        sandbox["name"] == NAME && sandbox["layers"][0]["active"] == true,
        "{sandbox}"
    );
}

#[test]
fn console_marks_a_receipt_that_was_changed() {
    let publisher = Publisher::new("");
    publisher.host.sh(
        &["--profile", &publisher.profile],
        "nemogate agent propose absent",
    );
    publisher
        .host
        .host_sh("sed -i s/refused/expired/ ~/.local/state/nemogate/runs/*.jsonl");
    assert_eq!(
        Console::open(&publisher.host).view("receipts")[0]["signed"],
        false
    );
    publisher
        .host
        .nemogate(&["receipt", "list"])
        .refused("wrong signature");
}

#[test]
fn no_rule_lets_a_sandbox_reach_the_console() {
    let host = Fixture::new();
    let console = Console::open(&host);
    let port = console.origin.rsplit(':').next().unwrap();
    let profile = host.profile(
        "alias",
        &format!("[[network.allow]]\nhost = 'a.test'\nconnect_to = '127.0.0.1:{port}'"),
    );
    let script = format!(
        "curl -s 'http://127.0.0.1:{port}/?{}' http://a.test/",
        console.query
    );
    let ran = host.sh(&["--host-port", port, "--profile", &profile], &script);
    assert_eq!(ran.stdout.matches("network.console").count(), 2, "{ran:?}");
}
