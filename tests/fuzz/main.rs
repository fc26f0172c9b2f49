//! A seeded mutation fuzzer for every parser and stream rewriter. A release build aborts on a panic,
//! so each target must take any bytes, and most also have a property to keep.
//!
//! `NEMOGATE_FUZZ_SECONDS` runs each target for that long, and `NEMOGATE_FUZZ_SEED` picks other cases.

#[path = "../common/mod.rs"]
mod common;
mod files;
mod network;
mod rails;
mod wire;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use fastrand::Rng;
use serde::de::IgnoredAny;

const MOST_FINDINGS: usize = 5;
const TOKENS: &str = "\0 \r \n \r\n \n\n \t \" ' ` \\ / .. . : ; , = # @ * ** % %2e %2f %25 & &#x41; \\u00e9 \\ud83d \
    $ $( $(( ${ $' ( ) [ ] [[ ]] { } < > << <( | - -- ! 0 -1 65536 4294967296 18446744073709551615 \
    é İ ß \u{301} \u{200b} \u{feff} \u{fdfa} \u{e0041} 😀";
const JSON_VALUES: [&str; 11] = [
    "null",
    "true",
    "0",
    "1",
    "-1",
    "1e99",
    "\"\"",
    "\"é\"",
    "[]",
    "{}",
    "[null,1,\"x\",[],{}]",
];

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().expect(name))
}

/// Gives `check` each sample as it is, and then `quick` mutants of them.
fn fuzz(
    target: &str,
    quick: usize,
    samples: &[impl AsRef<[u8]>],
    mut check: impl FnMut(&[u8], &mut Rng),
) {
    let samples: Vec<&[u8]> = samples.iter().map(AsRef::as_ref).collect();
    let mut random = Rng::with_seed(setting("NEMOGATE_FUZZ_SEED").unwrap_or(1));
    let (seconds, started) = (setting("NEMOGATE_FUZZ_SECONDS"), Instant::now());
    let goes_on = |cases| {
        seconds.map_or(cases < samples.len() + quick, |limit| {
            started.elapsed().as_secs() < limit
        })
    };
    let (mut cases, mut findings) = (0, Vec::new());
    while goes_on(cases) && findings.len() < MOST_FINDINGS {
        let input = samples
            .get(cases)
            .map_or_else(|| mutant(&samples, &mut random), |sample| sample.to_vec());
        if catch_unwind(AssertUnwindSafe(|| check(&input, &mut random))).is_err() {
            findings.push(format!("b\"{}\"", input.escape_ascii()));
        }
        cases += 1;
    }
    println!("{target}: {cases} cases");
    assert!(
        findings.is_empty(),
        "{target} fails on:\n{}",
        findings.join("\n")
    );
}

fn fuzz_text(target: &str, quick: usize, samples: &[&str], mut check: impl FnMut(&str, &mut Rng)) {
    fuzz(target, quick, samples, |bytes, random| {
        check(&String::from_utf8_lossy(bytes), random)
    });
}

fn mutant(samples: &[&[u8]], random: &mut Rng) -> Vec<u8> {
    let mut bytes = samples[random.usize(..samples.len())].to_vec();
    for _ in 0..=random.usize(..5) / random.usize(1..4) {
        let (at, other) = (
            random.usize(..=bytes.len()),
            samples[random.usize(..samples.len())],
        );
        let near = (at + random.usize(1..12)).min(bytes.len());
        let token = random
            .choice(TOKENS.split(' ').collect::<Vec<_>>())
            .unwrap()
            .as_bytes();
        let (range, with) = match random.u8(..12) {
            0 => (at..(at + 1).min(near), vec![random.u8(..)]),
            1 => (at..near, Vec::new()),
            2 => (at..bytes.len(), Vec::new()),
            3 => (at..at, bytes[at..near].repeat(random.usize(1..6))),
            4 => (
                at..at,
                other[random.usize(..=other.len())..]
                    .iter()
                    .take(random.usize(1..40))
                    .copied()
                    .collect(),
            ),
            5 => (at..near, token.into()),
            6 => (
                line_start(&bytes, at)..line_start(&bytes, at),
                line_at(other, random.usize(..=other.len())).into(),
            ),
            7..=9 if let Some(value) = json_value_after(&bytes, at) => {
                (value, random.choice(JSON_VALUES).unwrap().into())
            }
            _ => (at..at, token.into()),
        };
        bytes.splice(range, with);
    }
    bytes
}

fn line_start(bytes: &[u8], at: usize) -> usize {
    memchr::memrchr(b'\n', &bytes[..at]).map_or(0, |end| end + 1)
}

/// With a blank line that follows it, so that a whole event is moved.
fn line_at(bytes: &[u8], at: usize) -> &[u8] {
    let rest = &bytes[line_start(bytes, at)..];
    let end = memchr::memchr(b'\n', rest).map_or(rest.len(), |end| end + 1);
    &rest[..end + usize::from(rest.get(end) == Some(&b'\n'))]
}

/// A change of type keeps JSON valid, and so gets past its parser.
fn json_value_after(bytes: &[u8], at: usize) -> Option<std::ops::Range<usize>> {
    let start = at + memchr::memmem::find(&bytes[at..], b"\":")? + 2;
    let mut values =
        serde_json::Deserializer::from_slice(&bytes[start..]).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some(start..start + values.byte_offset())
}

fn pieces<'a>(mut rest: &'a [u8], random: &mut Rng) -> Vec<&'a [u8]> {
    let longest = random.choice([2, 12, 200]).unwrap();
    let next = || {
        rest.split_off(..random.usize(1..=longest).min(rest.len()))
            .filter(|piece| !piece.is_empty())
    };
    std::iter::from_fn(next).collect()
}

fn holds(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}
