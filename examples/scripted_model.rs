//! The scripted model, driven by another program. It prints its port, and then each request as a
//! line of JSON. It answers with the next line of its input: a list of texts and `{tool, arguments}`.

use std::collections::BTreeMap;
use std::io::BufRead;

use nemogate::lab::model::Model;
use serde_json::json;

fn main() -> anyhow::Result<()> {
    let model = Model::start(|heard| {
        let headers: BTreeMap<_, _> = heard
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.to_str().ok()))
            .collect();
        println!(
            "{}",
            json!({"path": heard.path, "headers": headers, "body": heard.body})
        );
        let Some(Ok(answer)) = std::io::stdin().lock().lines().next() else {
            std::process::exit(0)
        };
        serde_json::from_str(&answer).expect("an answer is a list of texts and tool calls")
    })?;
    println!("{}", model.port);
    loop {
        std::thread::park();
    }
}
