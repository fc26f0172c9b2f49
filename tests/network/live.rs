//! Changing the policy of a running sandbox, and ports in both directions.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::fixture::{NAME, Net, unused_port};
use crate::server::{CHUNKED, Server, send, send_chunk};

const STATUS: &str = "curl -s -o /dev/null -w %{http_code}";

#[test]
fn reload_allow_and_revoke_take_effect_before_they_return() {
    let (server, net) = (Server::hello(), Net::new(""));
    let live = net.start(&[]);
    let status = || live.sh(&format!("{STATUS} https://x.wild.test")).stdout;
    assert_eq!(status(), "403");
    net.set_profile(&server.rule("*.wild.test", ""));
    for (change, expected) in [
        (&["reload", NAME][..], "200"),
        (&["revoke", NAME, "x.wild.test"], "403"),
        (&["reload", NAME], "403"),
        (&["allow", NAME, "X.wild.test"], "200"),
    ] {
        let changed = net.cli(&[&["policy"], change].concat());
        assert_eq!(
            (changed.code, &*status()),
            (0, expected),
            "{change:?}: {changed:?}"
        );
    }
    net.cli(&["policy", "revoke", NAME, "*.wild.test"]).ok();
    net.cli(&["policy", "allow", NAME, "x.wild.test"])
        .refused("wider denial");
}

#[test]
fn denied_connections_are_closed_and_the_others_go_on() {
    let server = Server::with(|_, client| {
        send(client, CHUNKED);
        send_chunk(client, "open\n");
    });
    let rules = |paths| {
        server.rule("a.test", "") + &server.rule("b.test", "") + &server.rule("x.wild.test", paths)
    };
    let net = Net::new(&rules("requests = ['GET /*']"));
    let live = net.start(&[]);
    live.sh("for u in a.test/1 b.test/2 x.wild.test/3 x.wild.test/4; do
               n=${u#*/}; { curl -sN -m 60 https://$u >$n.out; touch $n.closed; } >/dev/null 2>&1 &
               for i in $(seq 400); do [ -s $n.out ] || sleep 0.05; done
             done");
    assert!(
        net.cli(&["policy", "revoke", NAME, "a.test"])
            .stdout
            .contains("closed 1 connection")
    );
    net.set_profile(&rules("requests = ['GET /4']"));
    assert!(
        net.cli(&["policy", "reload", NAME])
            .stdout
            .contains("closed 1 connection")
    );
    let closed = live.sh(
        "for i in $(seq 400); do [ -e 1.closed -a -e 3.closed ] || sleep 0.05; done; echo *.closed",
    );
    assert_eq!(closed.stdout, "1.closed 3.closed\n");
}

#[test]
fn bad_reload_leaves_the_old_policy_in_force() {
    let server = Server::hello();
    let net = Net::new(&server.rule("a.test", ""));
    let live = net.start(&["--env", "KEY"]);
    for (profile, cause) in [
        (
            "allow = [{ host = 'b.test', credential.env = 'KEY' }]",
            "can read the variable KEY already",
        ),
        ("allow = [{ hots = 'b.test' }]", "did you mean `host`"),
        ("[filesystem]\nread = ['/usr']", "filesystem.read"),
        ("[process]\nmax_processes = 99", "process.max_processes"),
        (
            "allow = [{ host = 'b.test', credential.env = 'UNSET' }]",
            "UNSET",
        ),
    ] {
        net.set_profile(profile);
        let refused = net.cli(&["policy", "reload", NAME]);
        assert!(
            refused.code != 0 && refused.stderr.contains(cause),
            "{refused:?}"
        );
        assert_eq!(live.sh("curl -s https://a.test").stdout, "hello\n");
    }
}

#[test]
fn published_port_leads_inside_and_status_lists_it() {
    let (net, first, second) = (Net::new(""), unused_port(), unused_port());
    let live = net.start(&["--publish", &format!("{first}:3000")]);
    live.sh(
        "echo inside >file; /usr/bin/python3 -m http.server -b 127.0.0.1 3000 >/dev/null 2>&1 &
             curl -s --retry 20 --retry-delay 1 --retry-connrefused localhost:3000",
    );
    assert_eq!(
        net.cli(&["policy", "publish", NAME, &format!("{second}:3000")])
            .code,
        0
    );
    for port in [first, second] {
        let (mut visitor, mut page) = (
            TcpStream::connect(("127.0.0.1", port)).unwrap(),
            String::new(),
        );
        visitor
            .write_all(b"GET /file HTTP/1.0\r\n\r\n")
            .and_then(|()| visitor.read_to_string(&mut page))
            .unwrap();
        assert!(page.ends_with("inside\n"), "{page}");
    }
    let status = net
        .cli(&["status", NAME, "--json"])
        .stdout
        .replace([' ', '\n'], "");
    assert!(status.contains(r#""listening":[3000]"#), "{status}");
}

#[test]
fn port_that_is_taken_is_refused() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let ran = Net::new("").sh_with(
        &["--publish", &taken.local_addr().unwrap().port().to_string()],
        "echo started",
    );
    assert!(
        ran.code == 125 && ran.stdout.is_empty() && ran.stderr.contains("cannot publish"),
        "{ran:?}"
    );
}

#[test]
fn host_port_opens_that_one_port_of_the_hosts_loopback() {
    let (named, other) = (Server::hello(), Server::hello());
    let ran = Net::new("").sh_with(
        &["--host-port", &named.address.port().to_string()],
        &format!(
            "curl -s localhost:{} {} {}",
            named.address.port(),
            named.address,
            other.address
        ),
    );
    assert_eq!(
        (&*ran.stdout, other.seen().len()),
        ("hello\nhello\n", 0),
        "{ran:?}"
    );
}

#[test]
fn server_and_client_agree_on_where_localhost_is() {
    let ran = Net::new("").python(
        "find = lambda name, **how: {found[4][0] for found in socket.getaddrinfo(name, 80, **how)}\n\
         for name in 'localhost', 'App.localhost': print(find(name), find(name, flags=socket.AI_ADDRCONFIG))\n\
         print(find('localhost', family=socket.AF_INET6))",
    );
    let expected = "{'127.0.0.1'} {'127.0.0.1'}\n".repeat(2) + "{'::1'}\n";
    assert_eq!((&*ran.stdout, &*ran.stderr), (&*expected, ""));
}

#[test]
fn rule_or_route_for_a_name_under_localhost_leads_to_the_gateway() {
    let route = "[[inference.routes]]\napi = \"openai\"\nupstream = \"http://model.localhost\"\n";
    let ran = Net::new(&(Server::hello().rule("app.localhost", "") + route)).python(
        "for name in 'app', 'model', 'other': print(socket.gethostbyname(name + '.localhost')[:6])",
    );
    assert_eq!(ran.stdout, "198.18\n198.18\n127.0.\n", "{ran:?}");
}

#[test]
fn server_inside_keeps_its_loopback_port_beside_a_rule_for_that_port() {
    let server = Server::hello();
    let ran = Net::new(&server.rule("a.test", "ports = [5432]")).python(
        "connect('a.test', 5432); own = socket.create_server(('127.0.0.1', 5432))\n\
         connect('127.0.0.1', 5432).send(b'own'); print(own.accept()[0].recv(3))",
    );
    assert_eq!(ran.stdout, "b'own'\n", "{ran:?}");
}
