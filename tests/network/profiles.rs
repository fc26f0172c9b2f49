//! The add-on profiles, against mocks, and the settings that come along from the user's home.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::fixture::{KEY, Net};
use crate::server::{Seen, Server, answer};

pub fn git(folder: &Path, arguments: &[&str]) -> String {
    let ran = Command::new("git")
        .current_dir(folder)
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .args(arguments)
        .output()
        .unwrap();
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8(ran.stdout).unwrap()
}

/// Leads a built-in rule's host to the mock, and allows nothing more.
fn mock(server: &Server, hosts: &[&str]) -> String {
    hosts
        .iter()
        .map(|host| server.rule(host, "requests = []"))
        .collect()
}

/// Serves the repositories in a folder with git's own CGI program.
pub fn git_server(root: &Path, request: &Seen) -> (String, Vec<u8>) {
    let (method, target) = request.line().split_once(' ').unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut cgi = Command::new("git");
    cgi.arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    cgi.envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "u"),
        ("REQUEST_METHOD", method),
        ("PATH_INFO", path),
    ]);
    cgi.envs([
        ("QUERY_STRING", query),
        (
            "CONTENT_TYPE",
            request.header("content-type").unwrap_or_default(),
        ),
    ]);
    let mut cgi = cgi.stderr(Stdio::null()).spawn().unwrap();
    let _ = cgi.stdin.take().unwrap().write_all(&request.body);
    let output = cgi.wait_with_output().unwrap().stdout;
    let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
    (
        String::from_utf8_lossy(&output[..end + 2]).into(),
        output[end + 4..].into(),
    )
}

#[test]
fn github_push_reaches_only_the_workspaces_own_repository() {
    let net = Net::new("").with_env("GITHUB_TOKEN", KEY);
    let root = net.outside("github");
    for repository in ["github/us/app.git", "github/them/app.git"] {
        git(&net.outside(""), &["init", "-q", "--bare", repository]);
    }
    git(&net.workspace(), &["init", "-q"]);
    git(
        &net.workspace(),
        &["remote", "add", "origin", "git@github.com:us/app.git"],
    );
    let served = root.clone();
    let server = Server::with(move |request, client| {
        let (headers, body) = git_server(&served, request);
        answer(client, &headers, &body);
    });
    net.set_profile(&mock(&server, &["github.com", "api.github.com"]));

    let ran = net.sh_with(
        &["--profile", "github-push"],
        "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m work
         git fetch -q origin && git push -q origin HEAD:refs/heads/work; git push -q git@github.com:them/app.git HEAD:refs/heads/work
         for path in us/app/pulls them/app/pulls us/app/keys; do
           curl -s -o /dev/null -w %{http_code}, -d {} https://api.github.com/repos/$path
         done",
    );

    assert_eq!(ran.stdout, "200,403,403,", "{ran:?}");
    assert_eq!(
        git(&root.join("us/app.git"), &["branch"]),
        "  work\n",
        "{ran:?}"
    );
    assert_eq!(git(&root.join("them/app.git"), &["branch"]), "");
    let login = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("x-access-token:{KEY}"))
    );
    assert_eq!(server.seen()[0].header("authorization"), Some(&*login));
    assert!(
        server
            .seen()
            .iter()
            .all(|seen| seen.header("authorization").is_some() == seen.line().contains("/us/app"))
    );
}

#[test]
fn sandbox_cannot_point_github_push_at_another_repository() {
    let net = Net::new("").with_env("GITHUB_TOKEN", KEY);
    git(&net.workspace(), &["init", "-q"]);
    git(
        &net.workspace(),
        &["remote", "add", "origin", "https://github.com/us/app"],
    );
    net.sh("git remote set-url origin https://github.com/them/app; sed -i s/us/them/ .git/config; cat .git/config >/tmp/c; cat /tmp/c >.git/config");
    let planned = net.cli(&["plan", "--profile", "github-push", "--", "true"]);
    assert!(
        planned.stdout.contains("/repos/us/app/pulls") && !planned.stdout.contains("them"),
        "{planned:?}"
    );
}

#[test]
fn github_profile_only_reads() {
    let server = Server::hello();
    let ran = Net::new(&mock(&server, &["api.github.com"])).sh_with(
        &["--profile", "github"],
        "curl -s https://api.github.com/repos/a/b; curl -s -d {} https://api.github.com/gists",
    );
    assert_eq!(server.lines(), ["GET /repos/a/b"], "{ran:?}");
}

#[test]
fn slack_profile_gates_posting_once_a_channel_was_read() {
    let server = Server::hello();
    let ran = Net::new(&mock(&server, &["slack.com"])).with_env("SLACK_BOT_TOKEN", KEY).sh_with(
        &["--profile", "slack", "--no-ask"],
        "u=https://slack.com/api; curl -s -d x $u/chat.postMessage $u/conversations.history $u/chat.postMessage $u/admin.users.remove
         curl -s $u/chat.postMessage?text=x",
    );
    assert_eq!(
        server.lines(),
        [
            "POST /api/chat.postMessage",
            "POST /api/conversations.history"
        ],
        "{ran:?}"
    );
    assert!(server.seen()[0].head.contains(KEY));
}

#[test]
fn mirror_settings_arrive_without_their_tokens() {
    let net = Net::new("").with_env("GOPROXY", "https://u:SECRET@go.test,direct");
    for (file, text) in [
        (
            ".npmrc",
            "\u{feff}registry=https://npm.test/\r\n//npm.test/:_authToken=SECRET\r\n_auth = SECRET\r\n",
        ),
        (
            ".config/pip/pip.conf",
            "[global]\nindex-url =\n  https://u:SECRET@pip.test/simple\nproxy = http://u:SECRET@p\n",
        ),
        (
            ".cargo/config.toml",
            "[registries.own]\nindex = 'sparse+https://cargo.test/'\ntoken = 'SECRET'\n[env]\nA = 'SECRET'\n",
        ),
    ] {
        std::fs::create_dir_all(net.fixture.home.join(file).parent().unwrap()).unwrap();
        std::fs::write(net.fixture.home.join(file), text).unwrap();
    }
    let seen = net
        .sh("cd; cat .npmrc .config/pip/pip.conf .cargo/config.toml; echo $GOPROXY")
        .stdout;
    for mirror in [
        "registry=https://npm.test/\n",
        "  https://pip.test/simple",
        "sparse+https://cargo.test/",
        "https://go.test,direct",
    ] {
        assert!(seen.contains(mirror), "{seen}");
    }
    assert!(!seen.contains("SECRET"), "{seen}");
}
