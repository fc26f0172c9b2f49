//! Sockets and pipes in a workspace: the host's must not be usable inside, and the sandbox's own must.

use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use crate::staging::{Tree, changed_at};

/// What is known of a sandbox that may have made some of its own.
#[derive(Clone, Copy)]
pub struct LiveSandbox<'a> {
    pub init: i32,
    pub was_idle_at: &'a dyn Fn(i64) -> bool,
}

pub fn is_the_hosts(tree: &Tree, path: &Path, sandbox: Option<LiveSandbox>) -> bool {
    let Ok(Some(handle)) = tree.name_only(path) else {
        return false;
    };
    let Ok(found) = handle.metadata() else {
        return false;
    };
    if found.file_type().is_fifo() {
        return sandbox.is_none_or(|sandbox| (sandbox.was_idle_at)(changed_at(&found)));
    }
    if !found.file_type().is_socket() {
        return true;
    }
    // Connecting a datagram socket sends nothing. One that nobody has bound is left, so that it can be removed.
    let connected = UnixDatagram::unbound()
        .and_then(|probe| probe.connect(format!("/proc/self/fd/{}", handle.as_raw_fd())));
    if connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused) {
        return false;
    }
    let is_bound_in = |process: &str| {
        let table = std::fs::read(format!("/proc/{process}/net/unix")).unwrap_or_default();
        let name = path.file_name().unwrap_or_default().as_bytes();
        table.split(|byte| *byte == b'\n').any(|line| {
            line.strip_suffix(name)
                .is_some_and(|rest| rest.ends_with(b"/") || rest.ends_with(b" "))
        })
    };
    sandbox.is_none_or(|sandbox| is_bound_in("self") || !is_bound_in(&sandbox.init.to_string()))
}
