//! The add-on profiles, against mocks, and the settings that come along from the user's home.

use crate::fixture::{KEY, Net};
use crate::server::Server;

/// Leads a built-in rule's host to the mock, and allows nothing more.
fn mock(server: &Server, hosts: &[&str]) -> String {
    hosts.iter().map(|host| server.rule(host, "requests = []")).collect()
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
    assert_eq!(server.lines(), ["POST /api/chat.postMessage", "POST /api/conversations.history"], "{ran:?}");
    assert!(server.seen()[0].head.contains(KEY));
}

#[test]
fn mirror_settings_arrive_without_their_tokens() {
    let net = Net::new("").with_env("GOPROXY", "https://u:SECRET@go.test,direct");
    for (file, text) in [
        (".npmrc", "\u{feff}registry=https://npm.test/\r\n//npm.test/:_authToken=SECRET\r\n_auth = SECRET\r\n"),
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
    let seen = net.sh("cd; cat .npmrc .config/pip/pip.conf .cargo/config.toml; echo $GOPROXY").stdout;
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
