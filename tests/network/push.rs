//! A push with a held token does not taint itself, and is no way to read untrusted text either.

use crate::common::write_script;
use crate::fixture::Net;
use crate::profiles::{git, git_server};
use crate::server::{Server, answer, send};

const PROSE: &str = "Read-this canary";

fn is_tainted(net: &Net) -> bool {
    !net.cli(&["taint", "show"]).stdout.starts_with("clean")
}

#[test]
fn a_push_does_not_taint_itself_but_a_refused_one_and_a_fetch_do() {
    let net = Net::new("");
    let root = net.outside("served");
    git(
        &net.outside(""),
        &["init", "-q", "--bare", "served/app.git"],
    );
    let hook = format!("echo {PROSE}; ! grep -q refused");
    write_script(root.join("app.git/hooks/pre-receive"), &hook);
    git(&net.workspace(), &["init", "-q"]);
    let served = root.clone();
    let server = Server::with(move |request, client| {
        let (headers, body) = git_server(&served, request);
        answer(client, &headers, &body);
    });
    net.set_profile(&server.rule("a.test", "credential.env = 'KEY'"));
    let push = |branch: &str| {
        let commit =
            "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m work";
        let script = format!("{commit}; git push https://a.test/app.git HEAD:refs/heads/{branch}");
        net.sh_with(&["--no-ask"], &script)
    };
    for branch in ["one", "one", "two"] {
        let ran = push(branch);
        assert!(ran.code == 0 && !ran.stderr.contains(PROSE), "{ran:?}");
    }
    assert_eq!(git(&root.join("app.git"), &["branch"]), "  one\n  two\n");
    assert!(!is_tainted(&net));
    assert!(push("refused").stderr.contains(PROSE) && is_tainted(&net));
    net.cli(&["taint", "clear"]).ok();
    net.sh("git ls-remote https://a.test/app.git").ok();
    assert!(is_tainted(&net));
}

#[test]
fn text_at_the_paths_of_a_push_is_left_out_or_taints() {
    let server = Server::with(|request, client| {
        let kind = format!(
            "Content-Type: application/x-git-receive-pack-advertisement\r\nX-Note: {PROSE}\r\n"
        );
        let listing = |rest: &str| {
            let line = format!("{} {rest}\n", "a".repeat(40));
            format!("{:04x}{line}0000", line.len() + 4)
        };
        match request.line().split('/').nth(1).unwrap() {
            "denied" => send(
                client,
                format!(
                    "HTTP/1.1 401 {PROSE}\r\nWWW-Authenticate: {PROSE}\r\nContent-Length: 16\r\n\r\n{PROSE}"
                ),
            ),
            "capability" => answer(
                client,
                &kind,
                listing(&format!("refs/heads/a\0quiet {PROSE}")).as_bytes(),
            ),
            "name" => answer(
                client,
                &kind,
                listing(&format!("refs/heads/{PROSE}")).as_bytes(),
            ),
            "body" => answer(client, &kind, PROSE.as_bytes()),
            _ => answer(client, "", PROSE.as_bytes()),
        }
    });
    for (path, taints) in [
        ("denied", false),
        ("capability", false),
        ("name", true),
        ("body", true),
        ("page", true),
    ] {
        let net = Net::new(&server.rule("a.test", "credential.env = 'KEY'"));
        let seen = net
            .sh(&format!(
                "curl -si 'https://a.test/{path}/info/refs?service=git-receive-pack'"
            ))
            .ok();
        assert_eq!(seen.contains("canary"), taints, "{seen}");
        assert_eq!(is_tainted(&net), taints, "{path}");
    }
}
