//! What is at a path, exactly enough to tell whether it has changed.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, readlinkat};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::{Kind, Tree};
use crate::digest::Digest;
use crate::text::OsText;

/// Modes never include the setuid, setgid and sticky bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Node {
    File {
        digest: Digest,
        size: u64,
        mode: u32,
    },
    Folder {
        mode: u32,
    },
    Link {
        target: OsText,
    },
    /// A socket, pipe or device. It is never copied.
    Special,
}

impl Node {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub fn digest(&self) -> Option<Digest> {
        if let Self::File { digest, .. } = self {
            Some(*digest)
        } else {
            None
        }
    }

    /// The length of a file; 0 for the rest.
    pub fn size(&self) -> u64 {
        if let Self::File { size, .. } = self {
            *size
        } else {
            0
        }
    }
}

impl Tree {
    /// Describes what is at `path`, which takes reading all of a file.
    pub fn node(&self, path: &Path) -> Result<Option<Node>> {
        let Some(metadata) = self.stat(path)? else {
            return Ok(None);
        };
        let mode = self.mode(&metadata);
        Ok(match Kind::of(&metadata) {
            Kind::Folder => Some(Node::Folder { mode }),
            Kind::Special => Some(Node::Special),
            Kind::Link => self.link_target(path)?.map(|target| Node::Link { target }),
            Kind::File => {
                let Some(file) = self.file(path)? else {
                    return Ok(None);
                };
                // A file that keeps growing must not keep us reading.
                let mut hashing = Hashing::new(file.take(metadata.len()));
                io::copy(
                    &mut BufReader::with_capacity(32 << 10, &mut hashing),
                    &mut io::sink(),
                )
                .with_context(|| self.cannot("read", path))?;
                Some(hashing.into_file(mode))
            }
        })
    }

    /// Where the link at `path` points; `None` if that is no link.
    pub fn link_target(&self, path: &Path) -> Result<Option<OsText>> {
        let link = self
            .handle(path, OFlag::O_PATH)
            .with_context(|| self.cannot("examine", path))?;
        Ok(link.and_then(|link| readlinkat(link, "").ok()).map(OsText))
    }
}

/// A reader or writer that hashes what passes through it, so that the bytes hashed are the bytes used.
pub struct Hashing<R> {
    source: R,
    hash: Sha256,
    size: u64,
}

impl<R> Hashing<R> {
    pub fn new(source: R) -> Self {
        Self {
            source,
            hash: Sha256::new(),
            size: 0,
        }
    }

    /// Of what has passed so far.
    pub fn digest(&self) -> Digest {
        Digest(self.hash.clone().finalize().into())
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.size += bytes.len() as u64;
    }

    /// The file made of what was read.
    pub fn into_file(self, mode: u32) -> Node {
        Node::File {
            digest: self.digest(),
            size: self.size,
            mode,
        }
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source
            .read(buffer)
            .inspect(|count| self.count(&buffer[..*count]))
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.source
            .write(bytes)
            .inspect(|count| self.count(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.source.flush()
    }
}
