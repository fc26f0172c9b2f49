//! Copy-on-write folders.

use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat, fstat};

use super::paths::{attributes_for, make_folder};
use super::step::Access;
use crate::state::files;
use crate::sys::mount;

/// Two overlays on one store would corrupt each other, so it is locked for as long as init lives.
pub fn claim_store(path: &Path) -> Result<OwnedFd> {
    files::make_private_folder(path)?;
    let store = File::open(path)?;
    store
        .try_lock()
        .context("another sandbox is using its store")?;
    let _held_until_exit = store.try_clone()?.into_raw_fd();
    Ok(store.into())
}

/// A store that `is_single_use` is not flushed, which would make the run wait for the whole disk at its end.
pub fn create(lower: &OwnedFd, store: &OwnedFd, is_single_use: bool) -> Result<OwnedFd> {
    let upper = make_folder(store, "upper", 0o700)?;
    let work = make_folder(store, "work", 0o700)?;
    // The overlay's own folder shows the mode of the upper one.
    fchmodat(
        store,
        "upper",
        Mode::from_bits_truncate(fstat(lower)?.st_mode),
        FchmodatFlags::FollowSymlink,
    )?;
    let by_descriptor = |folder: &OwnedFd| format!("/proc/self/fd/{}", folder.as_raw_fd());
    let paths = [lower, &upper, &work].map(by_descriptor);
    let mut options = vec![
        (c"lowerdir", &*paths[0]),
        (c"upperdir", &paths[1]),
        (c"workdir", &paths[2]),
        (c"userxattr", ""),
    ];
    if is_single_use {
        options.push((c"volatile", ""));
    }
    mount::create(c"overlay", &options, attributes_for(Access::Write)).context(
        "cannot make it copy-on-write: it must have no mount inside it, and nemogate's state folder \
         must be on a local filesystem that is not an overlay itself (XDG_STATE_HOME moves it)",
    )
}
