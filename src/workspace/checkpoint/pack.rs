//! One file that holds all of an area's stored content. It is only ever added to, and pruning punches
//! holes in it, so what is stored never moves.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::parallel;
use crate::state::files;
use crate::sync::lock;
use crate::text::OsText;
use crate::workspace::Store;
use crate::workspace::blocks::{self, BLOCK, Hash};
use crate::workspace::snapshot::{Folder, Snapshot};

/// The format's version is in its name.
const NAME: &str = "pack-1";
const DAMAGED: &str = "the checkpoint is damaged, or has been pruned";
/// Small files are gathered into writes of this size.
const BATCH: usize = 1 << 20;

/// A stretch of the pack: a file's blocks, a folder's entries, or a snapshot's list of folders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub hash: Hash,
    pub offset: u64,
    pub length: u64,
}

pub struct Pack {
    pub(super) file: File,
}

impl Pack {
    pub fn path(store: &Store) -> std::path::PathBuf {
        store.folder.join(NAME)
    }

    /// The store's folder must exist.
    pub fn open(store: &Store) -> Result<Self> {
        let file = files::private().create(true).open(Self::path(store));
        Ok(Self {
            file: file.context("cannot open the checkpoints")?,
        })
    }

    pub fn open_to_read(store: &Store) -> Option<Self> {
        File::open(Self::path(store)).ok().map(|file| Self { file })
    }

    /// Gives `sink` each block of a stored file with its offset, and then gives its size.
    pub fn each_block(
        &self,
        blob: Blob,
        sink: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<u64> {
        let stretch = Stretch {
            file: &self.file,
            at: blob.offset,
        }
        .take(blob.length);
        let decoded = blocks::decode(
            BufReader::with_capacity(BLOCK.min(blob.length as usize), stretch),
            sink,
        );
        let (size, hash) = match decoded {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => anyhow::bail!(DAMAGED),
            decoded => decoded?,
        };
        ensure!(hash == blob.hash, DAMAGED);
        Ok(size)
    }

    /// For a file whose size the caller has checked.
    pub fn read_file(&self, blob: Blob) -> Result<Vec<u8>> {
        // The offsets can be trusted only once the hash has been checked.
        let mut pieces = Vec::new();
        let size = self.each_block(blob, |offset, block| {
            pieces.push((offset as usize, block.to_vec()));
            Ok(())
        })?;
        let mut bytes = vec![0; size as usize];
        for (offset, piece) in pieces {
            bytes[offset..][..piece.len()].copy_from_slice(&piece);
        }
        Ok(bytes)
    }

    pub fn load<T: DeserializeOwned>(&self, blob: Blob) -> Result<T> {
        ensure!(blob.length < 1 << 32, DAMAGED);
        let mut bytes = vec![0; blob.length as usize];
        self.file
            .read_exact_at(&mut bytes, blob.offset)
            .context(DAMAGED)?;
        ensure!(blake3::hash(&bytes) == blob.hash, DAMAGED);
        Ok(postcard::from_bytes(&bytes)?)
    }

    pub fn load_snapshot(&self, blob: Blob) -> Result<Snapshot> {
        self.load_beside(blob, &Snapshot::default())
    }

    /// Reads only the folders that `known` does not have.
    pub fn load_beside(&self, blob: Blob, known: &Snapshot) -> Result<Snapshot> {
        let listed: Vec<(OsText, Blob)> = self.load(blob)?;
        let load = |(path, blob): &(OsText, Blob)| match known.folder(path) {
            Some(folder) if folder.blob.get() == Some(blob) => Ok(folder.clone()),
            _ => Ok(Arc::new(Folder {
                blob: OnceLock::from(*blob),
                ..self.load(*blob)?
            })),
        };
        let bytes: u64 = listed.iter().map(|(_, blob)| blob.length).sum();
        let folders: Vec<Result<Arc<Folder>>> = parallel::map(&listed, bytes as usize / 500, load);
        let pairs = listed
            .into_iter()
            .zip(folders)
            .map(|((path, _), folder)| Ok((path, folder?)));
        Ok(Snapshot {
            folders: pairs.collect::<Result<_>>()?,
        })
    }
}

struct Stretch<'a> {
    file: &'a File,
    at: u64,
}

impl Read for Stretch<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.at)?;
        self.at += count as u64;
        Ok(count)
    }
}

/// Adds to a pack, from any thread, while the store is locked. Unless it is committed, it leaves nothing.
pub struct Appender<'a> {
    pack: &'a Pack,
    start: u64,
    tail: Mutex<Tail>,
}

struct Tail {
    /// Where `unwritten` belongs.
    offset: u64,
    unwritten: Vec<u8>,
    known: HashMap<Hash, Blob>,
}

impl Tail {
    fn end(&self) -> u64 {
        self.offset + self.unwritten.len() as u64
    }

    fn push(&mut self, file: &File, bytes: &[u8]) -> io::Result<()> {
        self.unwritten.extend(bytes);
        if self.unwritten.len() >= BATCH {
            self.flush(file)
        } else {
            Ok(())
        }
    }

    fn flush(&mut self, file: &File) -> io::Result<()> {
        file.write_all_at(&self.unwritten, self.offset)?;
        crate::sys::fd::start_writing_back(file, self.offset, self.unwritten.len() as u64);
        self.offset = self.end();
        self.unwritten.clear();
        Ok(())
    }
}

impl<'a> Appender<'a> {
    /// Content that one of the `known` blobs has is not stored again.
    pub fn new(pack: &'a Pack, known: impl Iterator<Item = Blob>) -> Result<Self> {
        let start = pack.file.metadata()?.len();
        let known = known.map(|blob| (blob.hash, blob)).collect();
        Ok(Self {
            pack,
            start,
            tail: Mutex::new(Tail {
                offset: start,
                unwritten: Vec::new(),
                known,
            }),
        })
    }

    pub fn add_file(&self, file: &File, size: u64, advance: impl Fn(usize)) -> Result<Blob> {
        if size <= BATCH as u64 {
            let mut bytes = Vec::with_capacity(size as usize + 256);
            let hash = blocks::encode(file, size, |piece| io::Write::write_all(&mut bytes, piece))?;
            advance(size as usize);
            return self.add(hash, &bytes);
        }
        let mut tail = lock(&self.tail);
        let offset = tail.end();
        let hash = blocks::encode(file, size, |piece| {
            advance(piece.len());
            tail.push(&self.pack.file, piece)
        })?;
        if let Some(known) = tail.known.get(&hash).copied() {
            tail.flush(&self.pack.file)?;
            self.pack.file.set_len(offset)?;
            tail.offset = offset;
            return Ok(known);
        }
        let blob = Blob {
            hash,
            offset,
            length: tail.end() - offset,
        };
        tail.known.insert(hash, blob);
        Ok(blob)
    }

    pub fn add_snapshot(&self, snapshot: &Snapshot) -> Result<Blob> {
        let mut listed = Vec::with_capacity(snapshot.folders.len());
        for (path, folder) in &snapshot.folders {
            let blob = match folder.blob.get() {
                Some(blob) => *blob,
                None => self.add_value(&**folder)?,
            };
            listed.push((path, *folder.blob.get_or_init(|| blob)));
        }
        self.add_value(&listed)
    }

    fn add_value(&self, value: &impl Serialize) -> Result<Blob> {
        let bytes = postcard::to_stdvec(value)?;
        self.add(blake3::hash(&bytes).into(), &bytes)
    }

    fn add(&self, hash: Hash, bytes: &[u8]) -> Result<Blob> {
        let mut tail = lock(&self.tail);
        if let Some(known) = tail.known.get(&hash) {
            return Ok(*known);
        }
        let blob = Blob {
            hash,
            offset: tail.end(),
            length: bytes.len() as u64,
        };
        tail.push(&self.pack.file, bytes)?;
        tail.known.insert(hash, blob);
        Ok(blob)
    }

    /// Gives how many bytes were added. With `is_durable` they outlive a power cut from now on.
    pub fn commit(mut self, is_durable: bool) -> Result<u64> {
        let mut tail = lock(&self.tail);
        tail.flush(&self.pack.file)?;
        if is_durable {
            self.pack.file.sync_data()?;
        }
        let added = tail.offset - self.start;
        self.start = tail.offset;
        drop(tail);
        Ok(added)
    }
}

impl Drop for Appender<'_> {
    fn drop(&mut self) {
        // Pruning frees what this leaves.
        let _ = self.pack.file.set_len(self.start);
    }
}
