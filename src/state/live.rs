//! Names in use. A run locks `live/NAME.lock` for as long as it lives and removes it when it has
//! ended, so a marker that nobody has locked means a crash.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::{Name, RunId, State, files};
use crate::text;

/// The exclusive use of a name.
pub struct Live {
    file: File,
    path: PathBuf,
}

/// Unlike `flock`, this kind of lock can be tested without taking it.
const WHOLE_FILE: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: libc::SEEK_SET as _,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

impl State {
    fn marker_path(&self, name: &Name) -> PathBuf {
        self.root.join(format!("live/{name}.lock"))
    }

    /// Takes a name, or gives `None` if a live process has it.
    pub fn claim(&self, name: &Name) -> Result<Option<Live>> {
        self.folder("live")?;
        let path = self.marker_path(name);
        let context = || format!("cannot lock {}", text::path(&path));
        loop {
            let file = files::private()
                .create(true)
                .open(&path)
                .with_context(context)?;
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&WHOLE_FILE)) {
                Err(Errno::EAGAIN | Errno::EACCES) => return Ok(None),
                locked => locked.with_context(context)?,
            };
            // Its last owner may have removed it between our open and our lock.
            if file.metadata()?.nlink() > 0 {
                return Ok(Some(Live { file, path }));
            }
        }
    }

    /// What the run that has this name, or crashed with it, last wrote in its marker.
    pub fn marker(&self, name: &Name) -> Result<Option<String>> {
        Ok(files::if_present(read_marker(&self.marker_path(name)))?)
    }

    /// Whether a run is alive, or has crashed and not been cleaned up after. In doubt, it is.
    pub fn is_unfinished(&self, run: &RunId) -> bool {
        !self
            .marker(&run.name)
            .is_ok_and(|marker| marker.is_none_or(|marker| !marker.contains(&run.to_string())))
    }

    /// Keeps any run from taking a name until the result is dropped.
    pub fn claim_for_a_moment(&self, name: &Name) -> Result<impl Drop + use<>> {
        struct Claimed(Live);
        impl Drop for Claimed {
            fn drop(&mut self) {
                // An empty marker that stays belongs to no run. One with text is a crashed run's.
                if self.0.read_marker().is_ok_and(|marker| marker.is_empty()) {
                    let _ = self.0.release();
                }
            }
        }
        self.claim(name)?.map(Claimed).with_context(|| {
            format!("{name} is in use; wait for it, or end it with `nemogate stop {name}`")
        })
    }

    pub fn is_live(&self, name: &Name) -> Result<bool> {
        let Some(file) = files::if_present(File::open(self.marker_path(name)))? else {
            return Ok(false);
        };
        let mut lock = WHOLE_FILE;
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock))?;
        Ok(lock.l_type != libc::F_UNLCK as libc::c_short)
    }

    /// The names of live and of crashed runs.
    pub fn marked_names(&self) -> Result<Vec<Name>> {
        let names = files::names_in(&self.root.join("live"))?;
        Ok(names
            .iter()
            .filter_map(|name| name.strip_suffix(".lock")?.parse().ok())
            .collect())
    }

    /// Connects to the control socket of a live run.
    pub fn connect(&self, name: &Name) -> Result<UnixStream> {
        match with_socket_path(&self.marker_path(name), connect_without_waiting) {
            Ok(socket) => Ok(socket),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("{name} takes no more connections; if it is suspended, resume it with `fg`")
            }
            Err(_) => bail!("no sandbox named {name} is running; `nemogate status` lists them"),
        }
    }
}

/// A damaged marker reads as text that names no run.
fn read_marker(path: &Path) -> std::io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

/// A plain `connect` would wait for ever once a suspended supervisor's queue is full.
fn connect_without_waiting(path: &Path) -> std::io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    Ok(socket)
}

impl Live {
    pub fn read_marker(&self) -> Result<String> {
        Ok(read_marker(&self.path)?)
    }

    /// Overwrites the start of the marker in one call, so the text must never get shorter.
    pub fn write_marker(&self, text: &str) -> Result<()> {
        Ok(self.file.write_all_at(text.as_bytes(), 0)?)
    }

    /// Opens the run's control socket.
    pub fn listen(&self) -> Result<UnixListener> {
        with_socket_path(&self.path, |path| UnixListener::bind(path))
            .context("cannot open the control socket")
    }

    /// Frees the name. Dropping a `Live` instead leaves what a crash would.
    pub fn release(&self) -> Result<()> {
        files::if_present(fs::remove_file(self.path.with_extension("sock")))?;
        Ok(fs::remove_file(&self.path)?)
    }
}

/// A socket's path may have 107 bytes, so it is named through a descriptor of its folder.
fn with_socket_path<T>(
    marker: &Path,
    open: impl Fn(&Path) -> std::io::Result<T>,
) -> std::io::Result<T> {
    let folder = File::open(marker.with_file_name(""))?;
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
    open(
        &short
            .join(marker.file_name().unwrap_or_default())
            .with_extension("sock"),
    )
}
