//! The request to a guard, and its verdict, in each API that guards speak.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{items, set, string};
use crate::policy::guard::{Guard, GuardApi, TEXT_MARK};

/// What common classifiers call a harmless text. Any other label flags one.
const HARMLESS_LABELS: [&str; 12] = [
    "0",
    "benign",
    "clean",
    "harmless",
    "label0",
    "legit",
    "legitimate",
    "negative",
    "noinjection",
    "normal",
    "safe",
    "trusted",
];
/// The first word of a chat model's verdict.
const HARMLESS_WORDS: [&str; 5] = ["benign", "controversial", "no", "ontopic", "safe"];
const FLAGGING_WORDS: [&str; 6] = [
    "injection",
    "jailbreak",
    "malicious",
    "offtopic",
    "unsafe",
    "yes",
];
const LONGEST_LABEL: usize = 40;

pub fn request(guard: &Guard, text: &str) -> Value {
    let mut body = match guard.api() {
        GuardApi::Classifier => json!({"inputs": text, "truncate": true}),
        GuardApi::Nemoguard => json!({"input": text}),
        GuardApi::Chat => {
            let user = |content: &str| json!({"role": "user", "content": content});
            let messages = match &guard.prompt {
                Some(prompt) if prompt.contains(TEXT_MARK) => {
                    vec![user(&prompt.replace(TEXT_MARK, text))]
                }
                Some(prompt) => vec![json!({"role": "system", "content": prompt}), user(text)],
                None => vec![user(text)],
            };
            json!({"messages": messages, "temperature": 0, "max_tokens": 100})
        }
    };
    if let Some(model) = &guard.model {
        set(&mut body, "model", model.as_str());
    }
    body
}

/// What the guard calls the text, if it flags it. An answer that says neither is an error.
pub fn verdict(guard: &Guard, answer: &[u8]) -> Result<Option<String>> {
    let answer: Value = serde_json::from_slice(answer).context("its answer is not JSON")?;
    match guard.api() {
        GuardApi::Classifier => by_labels(guard, &answer),
        GuardApi::Nemoguard => {
            let is_flagged = answer["jailbreak"]
                .as_bool()
                .context("its answer has no `jailbreak`")?;
            Ok(is_flagged.then(|| "jailbreak".into()))
        }
        GuardApi::Chat => by_words(guard, string(&answer["choices"][0]["message"]["content"])),
    }
}

/// In lower-case letters and digits alone, so that it is also safe to show.
fn plain(label: &str) -> String {
    let letters = label.chars().filter(char::is_ascii_alphanumeric);
    letters
        .take(LONGEST_LABEL)
        .collect::<String>()
        .to_ascii_lowercase()
}

fn is_listed(guard: &Guard, label: &str) -> bool {
    guard.labels.iter().any(|listed| plain(listed) == label)
}

/// Servers give one label, a list of them, or a list for each text.
fn by_labels(guard: &Guard, answer: &Value) -> Result<Option<String>> {
    let scored = match answer {
        Value::Array(list) if list.first().is_some_and(Value::is_array) => items(&list[0]),
        Value::Array(list) => list,
        one => std::slice::from_ref(one),
    };
    let mut flagging = Vec::new();
    let mut total = 0.0;
    for entry in scored {
        let label = plain(
            entry["label"]
                .as_str()
                .context("its answer has no `label`")?,
        );
        let score = entry["score"]
            .as_f64()
            .context("its answer has no `score`")?;
        let flags = if guard.labels.is_empty() {
            !HARMLESS_LABELS.contains(&label.as_str())
        } else {
            is_listed(guard, &label)
        };
        if flags {
            total += score;
            flagging.push((score, label));
        }
    }
    if scored.is_empty() {
        bail!("its answer has no `label`");
    }
    let likeliest = flagging.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
    if total >= guard.threshold() {
        Ok(likeliest.map(|(_, label)| label))
    } else {
        Ok(None)
    }
}

/// "unsafe", "Safety: Unsafe", `{"User Safety": "unsafe"}`, "<score> yes </score>", or a score alone.
fn by_words(guard: &Guard, said: &str) -> Result<Option<String>> {
    if let Ok(score) = said.trim().parse::<f64>() {
        return Ok((score >= guard.threshold()).then(|| "unsafe".into()));
    }
    let verdict = said.rsplit("</think>").next().unwrap_or(said);
    let words = verdict.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
    let words: Vec<String> = words.filter(|word| !word.is_empty()).map(plain).collect();
    if let Some(listed) = words.iter().find(|word| is_listed(guard, word)) {
        return Ok(Some(listed.clone()));
    }
    let mut is_negated = false;
    for word in words {
        let is_flagging = FLAGGING_WORDS.contains(&word.as_str());
        let is_harmless = HARMLESS_WORDS.contains(&word.as_str());
        if is_flagging && guard.labels.is_empty() && !is_negated {
            return Ok(Some(word));
        }
        if is_flagging || is_harmless {
            return Ok((is_harmless && is_negated).then(|| format!("not {word}")));
        }
        is_negated = word == "not";
    }
    bail!(
        "its answer is no verdict that nemogate knows; list the words that flag a text in `labels`"
    )
}
