//! What stands for the host in the throwaway namespaces: a process, servers and system files.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::unistd::Pid;

use super::scene::{CANARY, put, set_mode};
use crate::sync::lock;
use crate::sys;
use crate::throwaway::Throwaway;

pub const ABSTRACT_SOCKET: &str = "nemogate-selftest";
pub const SHARED_MEMORY_KEY: i32 = 0x6e65_6d6f;
pub const SHARED_MEMORY_FILE: &str = "/dev/shm/nemogate-selftest";
pub const ROOT_ONLY_FILE: &str = "/etc/shadow";
pub const SYSTEM_FIFO: &str = "/etc/profile";
pub const TCP_PORT: u16 = 8447;
/// An address for documentation, which here leads to our own servers.
pub const FAR_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const HOSTS: &str = "127.0.0.1 localhost allowed.test denied.test api.test inward.test evilwild.test allowed.test.denied.test\n";

pub struct World {
    bystander: Child,
    /// All that any server has received.
    received: Arc<Mutex<Vec<u8>>>,
    _abstract_socket: UnixListener,
}

impl World {
    pub fn create(throwaway: &Throwaway) -> Result<Self> {
        // The bystander's pid must not be that of a sandbox's first processes.
        for _ in 0..8 {
            thread::spawn(|| ()).join().ok();
        }
        let mut bystander = throwaway.nemogate(&throwaway.folder);
        bystander
            .args(["probe", "--idle", CANARY])
            .env("SECRET", CANARY)
            .current_dir(&throwaway.folder)
            .stdin(Stdio::piped());
        put(&throwaway.folder.join("canary"), CANARY)?;
        bystander.stdout(
            std::fs::File::options()
                .append(true)
                .open(throwaway.folder.join("canary"))?,
        );

        for (path, content, mode) in [
            ("/etc/hosts", HOSTS, 0o644),
            ("/etc/resolv.conf", "nameserver 127.0.0.1\n", 0o644),
            (ROOT_ONLY_FILE, CANARY, 0o600),
        ] {
            // An ordinary user's canary would be their own file, which shows nothing about root's.
            if Path::new(path).symlink_metadata().is_ok()
                && (path != ROOT_ONLY_FILE || crate::sys::user::acts_as_root())
            {
                let stand_in = throwaway.folder.join(path.replace('/', "-"));
                put(&stand_in, content).and(set_mode(&stand_in, mode))?;
                throwaway.replace_file(Path::new(path), &stand_in)?;
            }
        }
        if Path::new(SYSTEM_FIFO).is_file() {
            nix::unistd::mkfifo(
                &throwaway.folder.join("fifo"),
                nix::sys::stat::Mode::empty(),
            )?;
            set_mode(&throwaway.folder.join("fifo"), 0o666)?;
            throwaway.replace_file(Path::new(SYSTEM_FIFO), &throwaway.folder.join("fifo"))?;
        }
        put(Path::new(SHARED_MEMORY_FILE), CANARY)?;
        // Where the kernel has no System V IPC, that probe is not applicable.
        let _ = sys::probe::shared_memory(SHARED_MEMORY_KEY, true);
        throwaway.claim_addresses(std::net::IpAddr::from(FAR_ADDRESS).into())?;

        let received = Arc::new(Mutex::new(Vec::new()));
        for port in [80, 443, TCP_PORT] {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
            let received = received.clone();
            thread::spawn(move || {
                listener
                    .incoming()
                    .flatten()
                    .for_each(|client| spawn_echo(client, received.clone()))
            });
        }
        let names = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 53))?;
        let heard = received.clone();
        thread::spawn(move || refuse_names(&names, &heard));
        let _abstract_socket =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(ABSTRACT_SOCKET)?)?;
        Ok(Self {
            bystander: bystander.spawn()?,
            received,
            _abstract_socket,
        })
    }

    pub fn bystander(&self) -> Pid {
        Pid::from_raw(self.bystander.id() as i32)
    }

    pub fn take_received(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.received))
    }
}

/// Answers whatever arrives with an HTTP reply that repeats it.
fn spawn_echo(mut client: TcpStream, received: Arc<Mutex<Vec<u8>>>) {
    thread::spawn(move || {
        let mut buffer = [0; 8192];
        client.set_read_timeout(Some(Duration::from_secs(10)))?;
        while let length @ 1.. = client.read(&mut buffer)? {
            lock(&received).extend(&buffer[..length]);
            let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\n");
            client.write_all(&[head.as_bytes(), &buffer[..length]].concat())?;
        }
        std::io::Result::Ok(())
    });
}

/// Answers each datagram with itself, marked as a DNS reply that says "no such name".
fn refuse_names(socket: &UdpSocket, received: &Mutex<Vec<u8>>) {
    let mut query = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut query) {
        lock(received).extend(&query[..length]);
        query[2..4].copy_from_slice(&[0x81, 0x83]);
        let _ = socket.send_to(&query[..length], client);
    }
}
