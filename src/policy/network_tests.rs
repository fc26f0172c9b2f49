use super::address::special_kind;
use super::host::{Endpoint, Host, HostPattern, Target};
use super::network::Network;
use super::request::{RequestLine, RequestPath, RequestPattern, is_graphql_query};
use super::{Verdict, from_toml};

fn network(toml: &str) -> Network {
    from_toml("test.toml", toml.as_bytes()).unwrap()
}

fn target(text: &str) -> Target {
    text.parse().unwrap()
}

fn pieces(random: &mut fastrand::Rng, choices: &[&str], most: usize) -> String {
    (0..random.usize(1..=most))
        .map(|_| choices[random.usize(..choices.len())])
        .collect()
}

#[test]
fn a_host_has_one_spelling() {
    assert_eq!(
        "API.Example.COM.".parse::<Host>().unwrap().to_string(),
        "api.example.com"
    );
    assert_eq!(
        "[::ffff:10.0.0.1]".parse::<Host>().unwrap().to_string(),
        "10.0.0.1"
    );
    let odd = [
        "",
        "a..b",
        "a.b..",
        "a\0.b",
        "u@a.b",
        "a b",
        "2130706433",
        "0x7f.1",
        "127.1",
        "010.0.0.1",
        "a.0x1f",
    ];
    for text in odd.into_iter().chain([
        "1.2.3.4.",
        "bücher.example",
        "a.b/c",
        "a%2eb",
        "[1.2.3.4]",
        "fe80::1%lo",
    ]) {
        assert!(text.parse::<Host>().is_err(), "{text:?}");
    }
}

#[test]
fn wildcards_over_a_registry_are_errors() {
    for text in [
        "*",
        "*.com",
        "*.COM.",
        "*.co.uk",
        "a*.example.com",
        "*.*.example.com",
        "a.example.com:22",
        "*.1.2",
    ] {
        assert!(text.parse::<HostPattern>().is_err(), "{text}");
    }
}

#[test]
fn endpoints_read_back_as_written() {
    for text in [
        "a.test",
        "*.a.test:22",
        "10.0.0.0/8:5432",
        "[2001:db8::1]:22",
        "2001:db8::/32",
        "2001:db8::/32:22",
    ] {
        assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
    }
    for text in [
        "a.test:0",
        "a.test:65536",
        "a.test:",
        "a.test:+1",
        "https://a.test",
    ] {
        assert!(text.parse::<Endpoint>().is_err(), "{text}");
    }
}

#[test]
fn property_wildcards_match_at_label_boundaries() {
    let pattern: HostPattern = "*.ab.test".parse().unwrap();
    let (mut random, mut matched) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..50_000 {
        let text = pieces(
            &mut random,
            &[
                "a", "b", "AB", ".", ".", "test", "ab.test", "-", "\0", "@", "1", "0x",
            ],
            6,
        );
        let Ok(host) = text.parse::<Host>() else {
            continue;
        };
        assert_eq!(host.to_string().parse::<Host>().unwrap(), host);
        let lower = text.to_lowercase();
        let labels: Vec<_> = lower.split_terminator('.').collect();
        assert_eq!(
            pattern.matches(&host),
            labels.len() > 2 && labels.ends_with(&["ab", "test"]),
            "{text:?}"
        );
        matched += usize::from(pattern.matches(&host));
    }
    assert!(matched > 50, "{matched}");
}

#[test]
fn property_no_spelling_of_a_path_escapes_its_rules() {
    let allow: RequestPattern = "GET /pub/**".parse().unwrap();
    let deny: RequestPattern = "* /pub/keys/**".parse().unwrap();
    let parts = [
        "/", "/", "/pub", "/keys", "pub", "%6beys", "KEYS", "..", ".", "%2e", "%2F", "%252f",
        "%5c", ";x", "a",
    ];
    let (mut random, mut passed) = (fastrand::Rng::with_seed(2), 0);
    for _ in 0..30_000 {
        let Ok(request) =
            RequestLine::new("GET", &format!("/pub{}", pieces(&mut random, &parts, 6)))
        else {
            continue;
        };
        assert_eq!(
            request.path.as_str().parse::<RequestPath>().unwrap(),
            request.path
        );
        if !allow.surely_matches(&request) || deny.may_match(&request) {
            continue;
        }
        passed += 1;
        for decodings in 0..=2 {
            let served = serve(request.path.as_str(), decodings);
            assert!(
                served[0] == "pub" && served.get(1).is_none_or(|next| next != "keys"),
                "{request:?}: {served:?}"
            );
        }
    }
    assert!(passed > 1000, "{passed}");
}

/// The folders that a file server would walk through.
fn serve(path: &str, decodings: usize) -> Vec<String> {
    let decode = |path: String, _| {
        percent_encoding::percent_decode_str(&path)
            .decode_utf8_lossy()
            .into_owned()
    };
    let mut walked = Vec::new();
    for segment in (0..decodings)
        .fold(path.to_owned(), decode)
        .to_lowercase()
        .split(['/', '\\'])
    {
        match segment.split(';').next().unwrap() {
            "" | "." => {}
            ".." => drop(walked.pop()),
            name => walked.push(name.to_owned()),
        }
    }
    walked
}

#[test]
fn one_star_stays_in_a_segment_but_takes_a_scoped_package() {
    let matches = |pattern: &str, path| {
        pattern
            .parse::<RequestPattern>()
            .unwrap()
            .surely_matches(&RequestLine::new("GET", path).unwrap())
    };
    assert!(
        matches("GET /*", "/@types%2fnode")
            && matches("get /a/**", "/a")
            && matches("READ /a%2Fb", "/a%2fb")
    );
    assert!(
        !matches("GET /*", "/a/b") && !matches("GET /*", "/a%2Fb") && !matches("GET /a/**", "/ab")
    );
    assert!(!matches("POST /**", "/") && !matches("GET /a/**", "/a/%2e%2e/b"));
}

#[test]
fn only_plain_graphql_queries_are_reads() {
    assert!(is_graphql_query(
        br#"{"query":"query Q { viewer { login } }","variables":{"a":1},"operationName":"Q"}"#
    ));
    let writes = [
        r#"{"query":"query A { a } mutation B { b }","operationName":"B"}"#,
        r#"{"query":"\u006dutation { b }"}"#,
        r#"{"query":"mutation { b }","query":"{ a }"}"#,
        r#"{"query":"{ a }","extensions":{"persistedQuery":{}}}"#,
        r#"["{ a }",{"query":"mutation { b }"}]"#,
    ];
    writes
        .iter()
        .for_each(|body| assert!(!is_graphql_query(body.as_bytes()), "{body}"));
}

#[test]
fn a_name_may_not_resolve_inward_unless_a_rule_says_so() {
    let rules = network(
        "allow = [{ host = 'a.test' }, { host = '0.0.0.0/0' }, { host = 'db.test', addresses = ['10.1.0.0/16'] }]",
    );
    let (plain, database) = (target("a.test:443"), target("db.test:443"));
    let inward = "127.0.0.1 0.0.0.0 169.254.1.1 10.1.0.1 172.31.0.1 192.168.0.1 100.64.0.1 224.0.0.1 198.18.0.1 \
        :: ::1 fe80::1 fd00::1 64:ff9b::a00:1 ::ffff:10.0.0.1 ::a00:1 2002:a00:1:: ff02::1";
    for address in inward.split(' ') {
        assert!(
            rules
                .access(&plain)
                .refuse_address(address.parse().unwrap())
                .is_some(),
            "{address}"
        );
    }
    for address in ["203.0.113.9", "172.32.0.1", "2001:db8::1"] {
        assert_eq!(special_kind(address.parse().unwrap()), None);
    }
    assert!(
        rules
            .access(&database)
            .refuse_address("10.1.0.1".parse().unwrap())
            .is_none()
    );
    assert!(
        rules
            .access(&database)
            .refuse_address("10.2.0.1".parse().unwrap())
            .is_some()
    );
    assert!(
        !rules
            .access(&target("169.254.1.1:80"))
            .connection()
            .is_allowed()
    );
}

#[test]
fn an_empty_list_allows_nothing_and_deny_wins() {
    let host = target("a.b.test:443");
    assert_eq!(
        Network::default().access(&host).connection().verdict,
        Verdict::Deny
    );
    assert!(
        !network("deny = ['a.b.test']\nallow = [{ host = '*.b.test' }]")
            .access(&host)
            .connection()
            .is_allowed()
    );
    let no_requests = network("allow = [{ host = 'a.b.test', requests = [] }]");
    assert!(
        no_requests
            .access(&host)
            .request(&RequestLine::new("GET", "/").unwrap())
            .is_err()
    );
    assert!(from_toml::<Network>("p", b"unlisted = 'learn'").is_err());
}

#[test]
fn an_open_rule_does_not_lend_another_rules_credential() {
    let rules = network(
        "allow = [{ host = 'a.test', requests = ['GET /**'], credential.env = 'K' }, { host = 'a.test' }]",
    );
    let host = target("a.test:443");
    let allowing = rules
        .access(&host)
        .request(&RequestLine::new("POST", "/").unwrap())
        .unwrap();
    assert!(matches!(allowing[..], [rule] if rule.credential.is_none()));
}
