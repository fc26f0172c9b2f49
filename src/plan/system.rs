//! The part of the filesystem that every sandbox has.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};

use super::Draft;
use crate::sandbox::namespaces::HOST_NAME;
use crate::sandbox::network::RESOLVER;
use crate::sandbox::step::{Access, Action, Content, Owner};
use crate::text::OsText;

/// nemogate's own read-only files inside.
pub const OWN_FOLDER: &str = "/run/nemogate";
/// The system's roots and the run's CA.
pub const CA_BUNDLE: &str = "/run/nemogate/ca-bundle.pem";
/// The run's CA alone.
pub const RUN_CA: &str = "/run/nemogate/ca.pem";
pub const INFERENCE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

/// None of these holds a daemon's socket.
const FOLDERS: [&str; 10] = [
    "/usr",
    "/etc",
    "/opt",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/run/current-system",
];
const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];
const LINKS: [(&str, &str); 6] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/var/tmp", "/tmp"),
];
/// These ask for root's uid and for no capability.
const ROOT_ONLY_IN_PROC: [&str; 7] = [
    "kpagecgroup",
    "kpagecount",
    "kpageflags",
    "pagetypeinfo",
    "slabinfo",
    "timer_list",
    "vmallocinfo",
];
const WHY: &str = "system";

pub fn add(draft: &mut Draft) -> Result<()> {
    for folder in FOLDERS {
        add_public(draft, Path::new(folder), WHY)?;
    }
    let view = &mut draft.view;
    for folder in ["/tmp", "/dev/shm"] {
        view.put(folder, Action::Private, WHY);
    }
    for device in DEVICES {
        view.put(device, Action::Device, WHY);
    }
    for (link, target) in LINKS {
        view.put(
            link,
            Action::Link {
                target: target.into(),
            },
            WHY,
        );
    }
    view.put("/dev/pts", Action::Terminals, WHY);
    view.put("/proc", Action::Processes, WHY);
    let root_only = ROOT_ONLY_IN_PROC.iter().filter(|_| draft.host.is_root());
    for file in root_only
        .chain(&["keys"])
        .map(|name| Path::new("/proc").join(name))
        .filter(|file| file.exists())
    {
        view.put(file, Action::Empty, "the host's kernel state");
    }
    let own_program = std::env::current_exe().context("cannot find nemogate's own program")?;
    let bind = Action::Bind {
        source: own_program.into(),
        access: Access::Read,
        owner: Owner::Caller,
    };
    view.put(
        format!("{OWN_FOLDER}/bin/nemogate"),
        bind,
        "`nemogate agent`",
    );
    add_network_files(draft);
    add_user(draft);
    if draft.host.uid == 0 {
        // As root, tar would fail on every file that an archive gives to another user, or marks setgid.
        draft.env.insert(
            "TAR_OPTIONS".into(),
            "--no-same-owner --no-same-permissions".into(),
        );
    }
    Ok(())
}

/// Shows what every user of the host may read in a folder, if it exists.
pub fn add_public(draft: &mut Draft, folder: &Path, why: &str) -> Result<()> {
    let found = draft.view.resolve(folder)?;
    if found.exists && draft.view.shows_host(&found.real) {
        draft.view.add_links(&found, why);
    } else if found.exists {
        let owner = if draft.host.is_root() {
            Owner::Nobody
        } else {
            Owner::Caller
        };
        draft.view.bind_as(&found, Access::Read, owner, why);
    }
    Ok(())
}

/// Programs read these once, so they are in place even when no host is allowed yet.
fn add_network_files(draft: &mut Draft) {
    // With no IPv6 address but ::1, clients take `localhost` as 127.0.0.1 alone, so servers must too.
    let hosts = format!(
        "127.0.0.1 localhost {HOST_NAME}\n::1 ip6-localhost ip6-loopback\n{INFERENCE} inference.local\n"
    );
    for (path, content) in [
        (
            "/etc/resolv.conf",
            Content::Text(format!("nameserver {RESOLVER}\n").into()),
        ),
        ("/etc/hosts", Content::Text(hosts.into())),
    ] {
        draft.view.put(path, Action::File(content), "the gateway");
    }
}

/// ssh and many libraries fail for a uid that is not in this file, as one from LDAP is not.
fn add_user(draft: &mut Draft) {
    let (uid, gid) = (draft.host.uid.to_string(), draft.host.gid);
    let mut passwd = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    if !passwd
        .lines()
        .any(|entry| entry.split(':').nth(2) == Some(&uid))
    {
        let name = std::env::var("USER")
            .ok()
            .filter(|name| !name.contains([':', '\n']))
            .unwrap_or_else(|| "user".into());
        passwd.insert_str(
            0,
            &format!(
                "{name}:x:{uid}:{gid}::{}:/bin/sh\n",
                OsText::from(&draft.host.home.real)
            ),
        );
        draft.view.put(
            "/etc/passwd",
            Action::File(Content::Text(passwd.into())),
            "a name for your uid",
        );
    }
}
