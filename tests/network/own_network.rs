//! A network namespace of a test's own, with made-up names and addresses.

use std::process::Command;

const HOSTS: &str = "127.0.0.1 localhost x.wild.test
203.0.113.10 a.test
10.9.9.9 b.test
2001:db8::10 v6.test";

/// Runs the calling test again where only these addresses exist. True for that second run.
pub fn is_in_own_network() -> bool {
    if std::env::var_os("IN_OWN_NETWORK").is_some() {
        return true;
    }
    let files = tempfile::tempdir().unwrap();
    std::fs::write(files.path().join("hosts"), HOSTS).unwrap();
    std::fs::write(
        files.path().join("resolv.conf"),
        "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n",
    )
    .unwrap();
    let set_up = r#"set -e; PATH=$PATH:/usr/sbin; ip link set lo up
        for a in 203.0.113.10 10.9.9.9 2001:db8::10; do ip address add $a dev lo; done
        for f in hosts resolv.conf; do chmod 644 $f; mount --bind $f /etc/$f; done; exec "$@""#;
    let user = if nix::unistd::geteuid().is_root() {
        &[][..]
    } else {
        &["--map-current-user", "--keep-caps"]
    };
    let mut again = Command::new("unshare");
    again
        .args(user)
        .args(["--net", "--mount", "sh", "-c", set_up, "sh"])
        .arg(std::env::current_exe().unwrap());
    again
        .args(["--exact", std::thread::current().name().unwrap()])
        .current_dir(&files)
        .env("IN_OWN_NETWORK", "1");
    let ran = again.output().unwrap();
    let said = String::from_utf8_lossy(&ran.stdout) + String::from_utf8_lossy(&ran.stderr);
    assert!(said.contains("1 passed"), "{said}");
    false
}
