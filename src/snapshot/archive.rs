//! A snapshot is a tar file: a header, the home under `home/`, and the SHA-256 of all that comes before.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, Entry, EntryType};

use crate::digest::Digest;
use crate::gate::taint::Cause;
use crate::progress::{Progress, size};
use crate::staging::{Hashing, Kind, Limits, Tree};
use crate::state::damage::{Damaged, OtherVersion};
use crate::state::{Name, files};
use crate::text;
use crate::workspace::memory::left::Exported;

const FORMAT_VERSION: u32 = 1;
const HEADER: &str = "nemogate-snapshot.json";
const HOME: &str = "home";
/// The last member, and the two empty blocks that end a tar file.
const TRAILER_LENGTH: u64 = 4 * 512;
const DAMAGED: &str = "it is damaged or cut short: its SHA-256 does not match";

#[derive(Serialize, Deserialize)]
pub struct Header {
    v: u32,
    pub name: Name,
    /// Why the home was tainted. A restored one is tainted again.
    pub tainted: Option<Cause>,
    /// What tainted runs had left in it, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left: Option<Vec<Exported>>,
}

impl Header {
    pub fn new(name: &Name, tainted: Option<Cause>) -> Self {
        Self {
            v: FORMAT_VERSION,
            name: name.clone(),
            tainted,
            left: None,
        }
    }
}

/// Sockets and pipes are left out. Nothing may be writing to `home`.
pub fn write(home: &Tree, header: &Header, file: &File) -> Result<()> {
    let progress = Progress::new("saving", room_for(home, Path::new(""), file)?);
    let mut tar = Builder::new(Hashing::new(BufWriter::with_capacity(256 << 10, file)));
    append_text(&mut tar, HEADER, &serde_json::to_vec(header)?)?;
    home.visit(Path::new(""), Limits::NONE, |path, metadata| {
        append(&mut tar, home, path, metadata, &progress)?;
        Ok(true)
    })?;
    let digest = tar.get_ref().digest();
    append_text(&mut tar, "SHA256", digest.hex().as_bytes())?;
    Ok(tar.into_inner()?.flush()?)
}

/// The size of what is at `start` and below, if the file system of `destination` has room for it.
pub fn room_for(tree: &Tree, start: &Path, destination: &File) -> Result<u64> {
    let mut bytes = 0u64;
    tree.visit(start, Limits::NONE, |_, metadata| {
        bytes = bytes.saturating_add(if metadata.is_file() {
            metadata.len()
        } else {
            0
        });
        Ok(true)
    })?;
    let disk = nix::sys::statvfs::fstatvfs(destination)?;
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    ensure!(
        bytes <= free,
        "it needs {}, and the disk has {} free",
        size(bytes),
        size(free)
    );
    Ok(bytes)
}

fn append(
    tar: &mut Builder<impl Write>,
    home: &Tree,
    path: &Path,
    metadata: &Metadata,
    progress: &Progress,
) -> Result<()> {
    let (name, mut entry) = (Path::new(HOME).join(path), blank_entry(0));
    entry.set_mode(home.mode(metadata));
    entry.set_mtime(metadata.mtime().try_into().unwrap_or(0));
    match Kind::of(metadata) {
        Kind::Special => {}
        Kind::Folder => {
            entry.set_entry_type(EntryType::Directory);
            tar.append_data(&mut entry, name, io::empty())?;
        }
        Kind::Link => {
            entry.set_entry_type(EntryType::Symlink);
            tar.append_link(
                &mut entry,
                name,
                home.link_target(path)?.context("a link has vanished")?,
            )?;
        }
        Kind::File => {
            entry.set_size(metadata.len());
            tar.append_data(
                &mut entry,
                name,
                progress.of(home.file(path)?.context("a file has vanished")?),
            )?;
        }
    }
    Ok(())
}

fn blank_entry(size: u64) -> tar::Header {
    let mut entry = tar::Header::new_gnu();
    entry.set_entry_type(EntryType::Regular);
    entry.set_size(size);
    entry.set_mode(0o600);
    entry.set_uid(0);
    entry.set_gid(0);
    entry
}

fn append_text(tar: &mut Builder<impl Write>, name: &str, text: &[u8]) -> io::Result<()> {
    tar.append_data(&mut blank_entry(text.len() as u64), name, text)
}

fn open(archive: &Path) -> Result<File> {
    ensure!(archive.metadata()?.is_file(), "it is not a file");
    Ok(File::open(archive)?)
}

pub fn header(archive: &Path) -> Result<Header> {
    read_header(Archive::new(open(archive)?).entries()?.next())
}

fn read_header(first: Option<io::Result<Entry<impl Read>>>) -> Result<Header> {
    #[derive(Deserialize)]
    struct Version {
        v: u32,
    }
    let first = first
        .and_then(Result::ok)
        .filter(|entry| *entry.path_bytes() == *HEADER.as_bytes());
    let text = files::read_limited(
        first.context("it is not a nemogate snapshot, or its start is damaged")?,
        64 << 10,
    )?;
    let Version { v } = serde_json::from_slice(&text).ok().context(DAMAGED)?;
    if v != FORMAT_VERSION {
        return Err(OtherVersion(v).into());
    }
    serde_json::from_slice(&text).ok().context(DAMAGED)
}

/// `source` has been read up to its trailer.
fn has_right_trailer(source: &mut Hashing<impl Read>) -> Result<bool> {
    let mut trailer = Builder::new(Vec::new());
    append_text(&mut trailer, "SHA256", source.digest().hex().as_bytes())?;
    Ok(files::read_limited(source, TRAILER_LENGTH)? == trailer.into_inner()?)
}

/// Reads all of it, and fails with [`Damaged`] if it is not what was written.
pub fn check(archive: &Path) -> Result<()> {
    if let Err(error) = header(archive)
        && error.is::<OtherVersion>()
    {
        return Err(error);
    }
    let file = open(archive)?;
    let length = file.metadata()?.len();
    let progress = Progress::new("checking a snapshot", length);
    let mut source = Hashing::new(BufReader::with_capacity(256 << 10, progress.of(file)));
    let mut body = (&mut source).take(length.saturating_sub(TRAILER_LENGTH));
    io::copy(&mut body, &mut io::sink())?;
    if has_right_trailer(&mut source)? {
        Ok(())
    } else {
        Err(Damaged(archive.into()).into())
    }
}

/// Fills an empty folder. The bytes are hashed as they are used, so the folder is good only if this succeeds.
pub fn unpack(archive: &Path, expected: Option<Digest>, home: &Tree) -> Result<Header> {
    let file = open(archive)?;
    let length = file.metadata()?.len();
    let progress = Progress::new("unpacking", length);
    let mut source = Hashing::new(BufReader::with_capacity(256 << 10, progress.of(file)));
    let mut body = (&mut source).take(length.saturating_sub(TRAILER_LENGTH));
    let mut tar = Archive::new(&mut body);
    let mut entries = tar.entries()?;
    let header = read_header(entries.next())?;
    entries.try_for_each(|entry| unpack_one(entry.ok().context(DAMAGED)?, home))?;
    io::copy(&mut body, &mut io::sink())?;

    ensure!(has_right_trailer(&mut source)?, DAMAGED);
    let found = source.digest();
    ensure!(
        expected.is_none_or(|expected| expected == found),
        "its digest is {found}, not the one given"
    );
    Ok(header)
}

fn unpack_one(mut entry: Entry<impl Read>, home: &Tree) -> Result<()> {
    let named = entry.path()?.into_owned();
    let is_plain = named
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    let path: Option<PathBuf> = named
        .strip_prefix(HOME)
        .ok()
        .filter(|_| is_plain)
        .map(|path| path.iter().collect());
    let path = path.with_context(|| {
        format!(
            "it has a path that leads out of the home: {}",
            text::path(&named)
        )
    })?;
    let (mode, modified) = (
        entry.header().mode()?,
        Duration::from_secs(entry.header().mtime()?),
    );
    match entry.header().entry_type() {
        EntryType::Directory => home
            .make_folders(&path)
            .and_then(|()| home.set_mode(&path, mode)),
        EntryType::Symlink => home.put_link(&path, &entry.link_name()?.context(DAMAGED)?),
        EntryType::Regular => {
            home.put_file(&path, mode, &mut entry)?;
            // Build tools and caches go by these times.
            let stamped = home.file(&path)?.zip(UNIX_EPOCH.checked_add(modified));
            Ok(stamped.map_or(Ok(()), |(file, time)| file.set_modified(time))?)
        }
        _ => bail!("{} is not a file, folder or symlink", text::path(&named)),
    }
}
