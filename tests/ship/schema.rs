//! `profile schema`, as a validator that is not ours reads it.

use crate::common::{self, Fixture};

/// Whether the schema accepts each file.
fn accepted(fixture: &Fixture, files: &[String]) -> Vec<bool> {
    let mut compiler = boon::Compiler::new();
    let schema = fixture.nemogate(&["profile", "schema"]).json();
    compiler
        .add_resource("file:///schema.json", schema)
        .unwrap();
    let mut schemas = boon::Schemas::new();
    // This also checks the schema against its draft's own.
    let schema = compiler
        .compile("file:///schema.json", &mut schemas)
        .unwrap();
    let is_valid = |file: &String| {
        let profile = toml::from_str(&common::read(file)).unwrap();
        schemas.validate(&profile, schema).is_ok()
    };
    files.iter().map(is_valid).collect()
}

#[test]
fn every_shipped_profile_fits_the_schema() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/profiles")).unwrap();
    let files: Vec<String> = folder
        .map(|entry| common::text(&entry.unwrap().path()))
        .collect();
    assert_eq!(
        accepted(&Fixture::new(), &files),
        vec![true; files.len()],
        "{files:?}"
    );
}

#[test]
fn the_schema_and_the_parser_agree() {
    let cases = [
        (
            "[[network.allow]]\nhost = 'a.test'\nrequests = ['GET /**']\ncredential = { env = 'KEY' }",
            true,
        ),
        (
            "[[actions]]\nname = 'a'\nrun = ['true']\ntimeout = '1h'\n[skills]\nstore = 'team'",
            true,
        ),
        (
            "[process]\nmemory = '4GiB'\nmax_processes = 9\nenv = { CI = '1' }",
            true,
        ),
        ("[filesystem]\nwirte = []", false),
        ("[filesystem]\nread = '/srv'", false),
        ("[filesystem]\nworkspace = 'yes'", false),
        ("[network]\nunlisted = 'learn'", false),
        ("[[network.allow]]\nports = [443]", false),
        ("[[network.allow]]\nhost = 'a.test'\nports = [0]", false),
        ("[[inference.routes]]\napi = 'other'", false),
        ("[[rails.rules]]\nrail = 'input'\ndecision = 'allow'", false),
    ];
    let fixture = Fixture::new();
    let files: Vec<String> = cases
        .iter()
        .enumerate()
        .map(|(at, (toml, _))| fixture.profile(&at.to_string(), toml))
        .collect();
    for ((toml, is_valid), is_accepted) in cases.into_iter().zip(accepted(&fixture, &files)) {
        let parsed =
            nemogate::policy::from_toml::<nemogate::policy::Profile>("case", toml.as_bytes());
        assert_eq!(
            (parsed.is_ok(), is_accepted),
            (is_valid, is_valid),
            "{toml}"
        );
    }
}
