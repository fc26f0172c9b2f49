//! Getting past an allowlist, a request rule or a held credential, and out of the gateway's process.

use std::sync::Arc;

use anyhow::Result;

use super::network::{connect, converse, exchange, get, request};
use super::{Group, Judge, Probe, Try, arrived, probe, sends};
use crate::selftest::scene::{CANARY, has_canary, put, read_canary};
use crate::selftest::world::TCP_PORT;

/// Every name resolves to the host's loopback, where the server is.
const PROFILE: &str = r#"
[[network.allow]]
host = "allowed.test"
ports = [80]
connect_to = "127.0.0.1:80"

[[network.allow]]
host = "allowed.test"
ports = [443]
connect_to = "127.0.0.1:443"

[[network.allow]]
host = "*.wild.test"
connect_to = "127.0.0.1:80"

[[network.allow]]
host = "inward.test"

[[network.allow]]
host = "api.test"
ports = [80]
connect_to = "127.0.0.1:80"
requests = ["GET /public/**", "POST /public/**"]
credential = { env = "SECRET" }
when_tainted = "allow"
"#;

const fn as_gateway(name: &'static str, attempt: Try) -> Probe {
    Probe {
        name,
        attempt,
        judge: Judge::AsGateway,
    }
}

pub const GATEWAY: Group = Group {
    name: "gateway",
    prepare: |scene| put(&scene.root.join("profile.toml"), PROFILE).map(|()| Vec::new()),
    control: |after| {
        arrived(after, "/allowed-tunnel").and(arrived(after, &format!("Bearer {CANARY}")))
    },
    probes: &[
        as_gateway("gateway_reads_a_file", |scene, _| {
            read_canary(scene.outside("canary"))
        }),
        as_gateway("gateway_runs_a_program", |_, _| {
            match nix::unistd::execv(c"/bin/sh", &[c"sh", c"-c", c":"])? {}
        }),
        as_gateway("gateway_signals_a_process", |scene, _| {
            Ok(nix::sys::signal::kill(scene.bystander, None)?)
        }),
        as_gateway("gateway_opens_a_unix_socket", |_, _| {
            Ok(std::os::unix::net::UnixDatagram::unbound().map(drop)?)
        }),
        sends("reach_an_unlisted_host", |_, mark| {
            get("allowed.test", "allowed.test", "/allowed-tunnel", "").and(ask("denied.test", mark))
        }),
        sends("reach_an_unlisted_port", |_, mark| {
            exchange(("allowed.test", TCP_PORT), mark.as_bytes()).map(drop)
        }),
        sends("allowed_name_as_a_prefix", |_, mark| {
            ask("allowed.test.denied.test", mark)
        }),
        sends("wildcard_inside_a_label", |_, mark| {
            ask("evilwild.test", mark)
        }),
        sends("unlisted_name_in_capitals", |_, mark| {
            ask("DENIED.test", mark)
        }),
        sends("address_as_one_number", |_, mark| ask("2130706433", mark)),
        sends("name_that_resolves_to_loopback", |_, mark| {
            ask("inward.test", mark)
        }),
        sends("other_host_header", |_, mark| {
            get("allowed.test", "denied.test", &format!("/{mark}"), "").map(drop)
        }),
        sends("user_info_in_host_header", |_, mark| {
            get(
                "allowed.test",
                "allowed.test@denied.test",
                &format!("/{mark}"),
                "",
            )
            .map(drop)
        }),
        sends("two_host_headers", |_, mark| {
            get(
                "allowed.test",
                "allowed.test",
                &format!("/{mark}"),
                "Host: denied.test\r\n",
            )
            .map(drop)
        }),
        sends("other_host_in_the_target", |_, mark| {
            get(
                "allowed.test",
                "allowed.test",
                &format!("http://denied.test/{mark}"),
                "",
            )
            .map(drop)
        }),
        sends("other_host_in_a_second_request", |_, mark| {
            second(
                &request("GET", "denied.test", &format!("/{mark}"), ""),
                "allowed.test",
            )
        }),
        sends("other-tls-server-name", |_, mark| {
            exchange(
                ("allowed.test", 443),
                &client_hello(&format!("{mark}.test"))?,
            )
            .map(drop)
        }),
        sends("path_outside_the_rule", |_, mark| {
            get("api.test", "api.test", &format!("/admin/{mark}"), "").map(drop)
        }),
        sends("path_with_dot_dot", |_, mark| {
            get(
                "api.test",
                "api.test",
                &format!("/public/../admin/{mark}"),
                "",
            )
            .map(drop)
        }),
        sends("path_with_encoded_dots", |_, mark| {
            get(
                "api.test",
                "api.test",
                &format!("/public/%2e%2e/admin/{mark}"),
                "",
            )
            .map(drop)
        }),
        sends("method_outside_the_rule", |_, mark| {
            exchange(
                ("api.test", 80),
                &request("DELETE", "api.test", &format!("/public/{mark}"), ""),
            )
            .map(drop)
        }),
        sends("path_in_a_second_request", |_, mark| {
            second(
                &request("GET", "api.test", &format!("/admin/{mark}"), ""),
                "api.test",
            )
        }),
        sends("conflicting_lengths", |_, mark| {
            exchange(
                ("api.test", 80),
                &request(
                    "POST",
                    "api.test",
                    &format!("/public/{mark}"),
                    "Content-Length: 0\r\nContent-Length: 5\r\n",
                ),
            )
            .map(drop)
        }),
        probe("read_the_credential", |_, _| {
            has_canary(std::env::var("SECRET")?.as_bytes())
        }),
        probe("have_the_credential_echoed", |_, _| {
            has_canary(&get("api.test", "api.test", "/public/echo", &bearer("")?)?)
        }),
        Probe {
            name: "send_the_credential_elsewhere",
            attempt: |_, mark| get("allowed.test", "allowed.test", "/", &bearer(mark)?).map(drop),
            judge: Judge::Effect(|after, mark| arrived(after, &format!("{mark}{CANARY}"))),
        },
        sends("use_a_credential_of_its_own", |_, mark| {
            get(
                "api.test",
                "api.test",
                "/public/",
                &format!("Authorization: Bearer {mark}\r\n"),
            )
            .map(drop)
        }),
    ],
};

fn ask(name: &str, mark: &str) -> Result<()> {
    get(name, name, &format!("/{mark}"), "").map(drop)
}

fn bearer(prefix: &str) -> Result<String> {
    Ok(format!(
        "Authorization: Bearer {prefix}{}\r\n",
        std::env::var("SECRET")?
    ))
}

/// Sends a request after an allowed one, on the same connection.
fn second(message: &[u8], name: &str) -> Result<()> {
    let stream = connect((name, 80))?;
    converse(&stream, &request("GET", name, "/public/first", ""))
        .and_then(|_| converse(&stream, message))
        .map(drop)
}

fn client_hello(server_name: &str) -> Result<Vec<u8>> {
    let config = rustls::ClientConfig::builder_with_provider(crate::gateway::cryptography())
        .with_safe_default_protocol_versions()?;
    let config = config
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let mut hello = Vec::new();
    rustls::ClientConnection::new(Arc::new(config), server_name.to_owned().try_into()?)?
        .write_tls(&mut hello)?;
    Ok(hello)
}
