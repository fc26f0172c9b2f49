//! `profile import`.

use nemogate::policy::request::RequestLine;
use nemogate::policy::{self, Profile};

use crate::common::{self, Fixture, Ran};
use crate::server::{ROOT, Server};

const READ_ONLY_FOR_CURL: &str = "version: 1
filesystem_policy:
  include_workdir: true
  read_only: [/usr, /etc, /srv/data]
  read_write: [/sandbox, /tmp]
network_policies:
  docs:
    endpoints:
      - { host: A.test, port: 443, protocol: rest, enforcement: enforce, access: read-only }
    binaries:
      - path: /usr/bin/curl
";

fn import(yaml: impl AsRef<[u8]>, accept: &str) -> Ran {
    let fixture = Fixture::new();
    common::write(fixture.workspace.join("policy.yaml"), yaml);
    let accept = ["--accept", accept]
        .into_iter()
        .filter(|_| !accept.is_empty());
    fixture.nemogate(
        &["profile", "import", "policy.yaml"]
            .into_iter()
            .chain(accept)
            .collect::<Vec<_>>(),
    )
}

#[track_caller]
fn profile(ran: &Ran) -> Profile {
    assert_eq!(ran.code, 0, "{ran:#?}");
    policy::from_toml("imported", ran.stdout.as_bytes()).unwrap()
}

/// A policy that lets any program use these endpoints.
fn with_endpoints(endpoints: &[&str]) -> String {
    let endpoints = endpoints
        .iter()
        .map(|fields| format!("{{{fields}}}"))
        .collect::<Vec<_>>()
        .join(", ");
    format!(
        "version: 1\nnetwork_policies:\n  all: {{binaries: [{{path: '/**'}}], endpoints: [{endpoints}]}}\n"
    )
}

fn rest(fields: &str) -> String {
    format!("host: a.test, port: 443, protocol: rest, enforcement: enforce, {fields}")
}

/// Those of the requests to a.test that the imported profile allows.
fn passing<'a>(ran: &Ran, requests: &[&'a str]) -> Vec<&'a str> {
    let (network, target) = (profile(ran).network, "a.test:443".parse().unwrap());
    let access = network.access(&target);
    let passes = |request: &&str| {
        let (method, path) = request.split_once(' ').unwrap();
        access.connection().is_allowed()
            && access
                .request(&RequestLine::new(method, path).unwrap())
                .is_ok()
    };
    requests.iter().copied().filter(passes).collect()
}

#[test]
fn the_suggested_command_gives_a_profile_where_get_passes_and_post_gets_403() {
    let (fixture, server) = (Fixture::new(), Server::hello());
    common::write(fixture.workspace.join("my policy.yaml"), READ_ONLY_FOR_CURL);
    let first = fixture.nemogate(&["profile", "import", "my policy.yaml"]);
    assert_eq!(profile(&first), Profile::default());
    assert!(
        first
            .stderr
            .contains("left out  docs: `binaries` limits it to /usr/bin/curl"),
        "{first:#?}"
    );

    let suggested = first
        .stderr
        .lines()
        .find_map(|line| line.strip_prefix("  nemogate "))
        .unwrap();
    let imported = fixture.host_sh(&format!("{} {suggested}", common::NEMOGATE));
    assert!(
        imported.contains("# accepted  docs: `binaries`") && !imported.contains("/srv/data"),
        "{imported}"
    );
    let root = common::write(fixture.outside.join("root.pem"), ROOT.pem());
    let local = format!(
        "[network]\nupstream_ca = {root:?}\n{}",
        server.rule("a.test", "requests = []")
    );
    let flags = [
        "--profile",
        &fixture.profile("imported", &imported),
        "--profile",
        &fixture.profile("local", &local),
    ];
    let ran = fixture
        .sh(&flags, "for m in GET POST; do curl -so /dev/null -w '%{http_code} ' -X $m https://a.test/zen; done");
    assert_eq!(ran.ok(), "200 403");
    assert_eq!(server.lines(), ["GET /zen"]);
}

#[test]
fn each_field_that_cannot_be_enforced_holds_its_rule_back_until_accepted() {
    let plain = with_endpoints(&["host: a.test, port: 443"]);
    for (field, yaml) in [
        ("binaries", "preset: {name: chat}\nnetwork_policies: {chat: {endpoints: [{host: a.test, port: 443}]}}".into()),
        ("host", with_endpoints(&["host: '*.a.test', port: 443"])),
        ("host", with_endpoints(&["host: 'api.*.a.test', port: 443"])),
        ("allowed_ips", with_endpoints(&["host: a.test, port: 6379, protocol: tcp, allowed_ips: [10.0.0.0/8]"])),
        ("protocol", with_endpoints(&["host: a.test, port: 443, protocol: graphql, access: read-only"])),
        ("protocol", with_endpoints(&["host: a.test, port: 443, protocol: websocket, access: read-only"])),
        ("query", with_endpoints(&[&rest("rules: [{allow: {method: GET, path: /a, query: {tag: v1}}}]")])),
        ("path", with_endpoints(&[&rest("path: '/v1/**', rules: [{allow: {method: GET, path: '/*/a'}}]")])),
        ("hours", with_endpoints(&["host: a.test, port: 443, hours: 9-17"])),
        ("quotas", format!("{plain}quotas: {{requests: 5}}")),
        ("network_middlewares", format!("{plain}network_middlewares: {{m: {{endpoints: {{include: [A.TEST]}}}}}}")),
    ] {
        let held = import(&yaml, "something_else");
        assert_eq!(profile(&held).network.allow, [], "{yaml}");
        assert!(held.stderr.contains(&format!("--accept something_else,{field}\n")), "{held:#?}");
        let accepted = import(&yaml, field);
        assert_eq!(profile(&accepted).network.allow.len(), 1, "{yaml}");
        assert!(
            accepted.stderr.contains(&format!("`{field}`")) && !accepted.stderr.contains("left out"),
            "{accepted:#?}"
        );
    }
}

#[test]
fn exact_equivalents_need_no_acceptance() {
    let yaml = with_endpoints(&[
        "host: '**.a.test', ports: [443, 8443]",
        "port: 5432, allowed_ips: [10.1.0.0/16]",
    ]);
    let ran = import(format!("{yaml}network_middlewares: {{}}"), "");
    let rules = profile(&ran).network.allow;
    let rules: Vec<_> = rules
        .iter()
        .map(|rule| format!("{} {:?}", rule.host, rule.ports))
        .collect();
    assert_eq!(rules, ["*.a.test [443, 8443]", "10.1.0.0/16 [5432]"]);
    assert_eq!(ran.stderr, "");
}

#[test]
fn acceptance_can_name_one_rule() {
    let yaml = format!("{READ_ONLY_FOR_CURL}  other: {{endpoints: [{{host: b.test, port: 443}}]}}");
    let rules = profile(&import(yaml, "binaries:other")).network.allow;
    assert_eq!(
        rules
            .iter()
            .map(|rule| rule.host.to_string())
            .collect::<Vec<_>>(),
        ["b.test"]
    );
}

#[test]
fn what_openshell_never_allows_is_not_imported() {
    for fields in [
        "host: localhost, port: 80",
        "host: 169.254.7.7, port: 80",
        "host: '::ffff:127.0.0.1', port: 80",
        "host: 0.0.0.0, port: 80",
        "host: 10.0.0.0/8, port: 80",
        "host: a.test, port: 6443",
        "host: a.test",
        "port: 80, allowed_ips: [0.0.0.0/0]",
        "host: a.test, port: 80, allowed_ips: [127.0.0.0/24]",
        "host: 10.0.0.1, port: 80, allowed_ips: [10.9.0.0/16]",
        "host: a.test, port: 80, protocol: rest",
        "host: a.test, port: 80, protocol: rest, access: readonly",
        "host: a.test, port: 80, protocol: rest, rules: [{allow: {method: read, path: /}}]",
    ] {
        let ran = import(with_endpoints(&[fields]), "host,allowed_ips,protocol");
        assert!(
            profile(&ran).network.allow.is_empty() && ran.stderr.contains("left out"),
            "{fields}: {ran:#?}"
        );
    }
}

#[test]
fn request_rules_allow_no_more_than_they_did() {
    let rules = "rules: [{allow: {method: get, path: '/repos/**'}}, {allow: {method: POST, path: '/**/pack'}}],
        deny_rules: [{method: '*', path: '/repos/x/k?ys/*'}, {method: GET, path: /repos/q, query: {a: b}}]";
    let ran = import(with_endpoints(&[&rest(&rules.replace('\n', ""))]), "");
    let requests = [
        "GET /repos",
        "GET /repos/a",
        "GET /repos/a/b",
        "POST /pack",
        "POST /a/b/pack",
        "GET /repos/x/keys/1",
        "GET /repos/q",
    ];
    assert_eq!(
        passing(&ran, &requests),
        ["GET /repos/a", "GET /repos/a/b", "POST /a/b/pack"]
    );

    let ran = import(
        with_endpoints(&[&rest("access: read-write, path: '/v1/**'")]),
        "",
    );
    assert_eq!(
        passing(&ran, &["PUT /v1/a", "DELETE /v1/a", "GET /v2"]),
        ["PUT /v1/a"]
    );
}

#[test]
fn rules_that_openshell_only_logged_are_enforced_and_said_to_be() {
    for fields in ["protocol: rest, access: read-only", "access: read-only"] {
        let ran = import(
            with_endpoints(&[&format!("host: a.test, port: 443, {fields}")]),
            "",
        );
        assert_eq!(passing(&ran, &["GET /", "POST /"]), ["GET /"]);
        assert!(
            ran.stderr.contains("here its rules are enforced"),
            "{ran:#?}"
        );
    }
}

#[test]
fn an_endpoint_that_is_left_out_still_limits_its_neighbours() {
    let requests = ["GET /a", "GET /admin", "POST /graphql"];
    let denying = rest("access: full, deny_rules: [{method: GET, path: /admin}], hours: 9-17");
    let graphql = "host: a.test, port: 443, protocol: graphql, path: /graphql, access: read-only";
    assert_eq!(
        passing(
            &import(
                with_endpoints(&[&rest("access: full"), &denying, graphql]),
                ""
            ),
            &requests
        ),
        ["GET /a"]
    );

    let both = with_endpoints(&["host: a.test, port: 443", &rest("access: read-only")]);
    assert_eq!(
        passing(&import(&both, ""), &requests),
        ["GET /a", "GET /admin"]
    );
    assert_eq!(passing(&import(&both, "overlap"), &requests), requests);
}

#[test]
fn a_containers_paths_are_not_granted_on_this_machine_until_accepted() {
    let yaml = "version: 1\nfilesystem_policy: {read_only: [/usr, /var/log, /, /tmp/../root], read_write: [/etc, /tmp]}";
    assert_eq!(
        import(yaml, "").ok(),
        "# Imported from policy.yaml\n\n[filesystem]\nworkspace = \"none\""
    );
    let filesystem = profile(&import(yaml, "read_only")).filesystem;
    assert_eq!(
        (filesystem.read_if_present, filesystem.write),
        (vec!["/var/log".into()], vec![])
    );
}

#[test]
fn text_in_a_policy_stays_text() {
    let yaml = "preset: {description: \"a\\\"\\n[[network.allow]]\"}
network_policies: {\"x\\n[[network.allow]]\\nhost='evil.test'\\e[2J\": {endpoints: [{host: a.test, port: 443}]}}";
    let ran = import(yaml, "binaries");
    assert_eq!(profile(&ran).network.allow.len(), 1);
    assert!(!ran.stderr.contains('\x1b') && !ran.stdout.contains('\x1b'));
}

#[test]
fn a_file_saved_on_windows_gives_the_same_profile() {
    let saved = format!("\u{feff}{}", READ_ONLY_FOR_CURL.replace('\n', "\r\n"));
    assert_eq!(
        import(saved, "binaries").ok(),
        import(READ_ONLY_FOR_CURL, "binaries").ok()
    );
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let bomb: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1))
        .collect();
    for (yaml, cause) in [
        ("name: something else".into(), "has neither"),
        ("version: 2".into(), "version 2"),
        (
            "version: 1\nnetwork_policies: {a: {}, a: {}}".into(),
            "duplicate",
        ),
        (with_endpoints(&["host: a.test, port: 70000"]), "line 3"),
        (
            with_endpoints(&["host: a.test, port: 1"; 2001]),
            "more than 2000 endpoints",
        ),
        (format!("version: 1\na: {}", "[".repeat(5000)), "line 2"),
        (format!("version: 1\na0: &a0 [x]\n{bomb}"), "cannot import"),
        ("#".repeat(2 << 20), "larger than"),
    ] {
        import(yaml, "").refused(cause);
    }
    import(b"\xff\xfev\0", "").refused("not UTF-8");
}
