//! git's index: what is tracked, and the skip-worktree bit.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::{Repository, open};
use crate::digest::Digest;

/// In hex digits.
pub type ObjectId = String;

/// Five million files need less.
const LARGEST: usize = 1 << 30;
/// Times, device, inode, mode, owner and size, which come before an entry's object id.
const STAT_FIELDS: usize = 40;
const MODE: Range<usize> = 24..28;
const HAS_MORE_FLAGS: u16 = 0x4000;
const PATH_LENGTH: u16 = 0x0fff;
const SKIP_WORKTREE: u16 = 0x4000;
/// The others are caches that git rebuilds, and some of them hold offsets that a rewrite would spoil.
const KEPT_EXTENSIONS: [&[u8]; 3] = [b"TREE", b"REUC", b"sdir"];

/// A missing or damaged index tracks nothing.
pub struct Index {
    hash: &'static Algorithm,
    /// The file, followed by its shared part and by any paths that had to be spelled out.
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// Each with its name and length.
    extensions: Vec<Range<usize>>,
}

#[derive(Clone)]
struct Entry {
    /// Where its stat fields and id are in `bytes`.
    start: usize,
    flags: u16,
    more_flags: u16,
    path: Range<usize>,
}

impl Index {
    pub fn of(repository: &Repository) -> Self {
        let hash = if repository.has_sha256_ids() {
            &SHA256
        } else {
            &SHA1_FOR_LEGACY_USE_ONLY
        };
        let file = open(&repository.git_dir.join("index"));
        let read = file.and_then(|file| Self::read(hash, &file, Some(&repository.git_dir)));
        read.unwrap_or_else(|| Self::empty(hash))
    }

    /// A digest of what an index file stages, without the times and inodes that `git status` refreshes.
    pub fn staged_digest(content: &[u8]) -> Option<Digest> {
        [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256]
            .into_iter()
            .find_map(|hash| {
                let mut index = Self {
                    bytes: content.to_vec(),
                    ..Self::empty(hash)
                };
                index.parse(None)?;
                let mut staged = Context::new(&SHA256);
                for entry in &index.entries {
                    staged.update(&index.bytes[entry.start..][MODE]);
                    staged.update(&entry.flags.to_be_bytes());
                    staged.update(&entry.more_flags.to_be_bytes());
                    staged.update(index.id(entry));
                    staged.update(index.path(entry));
                }
                Some(Digest::of(staged.finish()))
            })
    }

    /// Whether a file at `path`, or any below it, is tracked.
    pub fn tracks(&self, path: &Path) -> bool {
        let folder = [path.as_os_str().as_bytes(), b"/"].concat();
        let next = self
            .entries
            .partition_point(|entry| *self.path(entry) < *folder);
        self.find(path).is_some()
            || self
                .entries
                .get(next)
                .is_some_and(|entry| self.path(entry).starts_with(&folder))
    }

    /// The tracked files at `path` and below it.
    pub fn files_under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let first = self
            .entries
            .partition_point(|entry| self.path(entry) < path.as_os_str().as_bytes());
        let paths = self.entries[first..].iter().map(|entry| self.path(entry));
        let near = paths.take_while(|found| found.starts_with(path.as_os_str().as_bytes()));
        near.map(|found| Path::new(OsStr::from_bytes(found)))
            .filter(move |found| found.starts_with(path))
    }

    pub fn id_of(&self, path: &Path) -> Option<ObjectId> {
        self.find(path)
            .map(|at| hex::encode(self.id(&self.entries[at])))
    }

    /// The id that a file with this content has in this repository.
    pub fn id_for(&self, content: &[u8]) -> ObjectId {
        blob_id(self.hash == &SHA256, content)
    }

    /// Whether git has been told not to compare this path with the work tree.
    pub fn skips(&self, path: &Path) -> bool {
        self.find(path)
            .is_some_and(|at| self.entries[at].more_flags & SKIP_WORKTREE != 0)
    }

    pub fn skipped(&self) -> impl Iterator<Item = &Path> {
        let skipped = self
            .entries
            .iter()
            .filter(|entry| entry.more_flags & SKIP_WORKTREE != 0);
        skipped.map(|entry| Path::new(OsStr::from_bytes(self.path(entry))))
    }

    pub fn set_skipped(&mut self, path: &Path, is_skipped: bool) {
        let Some(at) = self.find(path) else { return };
        if is_skipped {
            self.entries[at].more_flags |= SKIP_WORKTREE;
        } else {
            self.entries[at].more_flags &= !SKIP_WORKTREE;
        }
    }

    /// The index as one file. git splits it again, if it is set to, when it next writes it.
    pub fn to_bytes(&self) -> Vec<u8> {
        let version: u32 = if self.entries.iter().any(|entry| entry.more_flags != 0) {
            3
        } else {
            2
        };
        let mut file = [
            *b"DIRC",
            version.to_be_bytes(),
            (self.entries.len() as u32).to_be_bytes(),
        ]
        .concat();
        for entry in &self.entries {
            let start = file.len();
            file.extend(&self.bytes[entry.start..][..STAT_FIELDS + self.hash.output_len()]);
            let length = entry.path.len().min(PATH_LENGTH.into()) as u16;
            let flags = entry.flags & !(HAS_MORE_FLAGS | PATH_LENGTH) | length;
            if entry.more_flags == 0 {
                file.extend(flags.to_be_bytes());
            } else {
                file.extend((flags | HAS_MORE_FLAGS).to_be_bytes());
                file.extend(entry.more_flags.to_be_bytes());
            }
            file.extend(self.path(entry));
            file.resize(start + padded(file.len() - start), 0);
        }
        for extension in self
            .extensions
            .iter()
            .map(|range| &self.bytes[range.clone()])
        {
            if KEPT_EXTENSIONS.contains(&&extension[..4]) {
                file.extend(extension);
            }
        }
        let checksum = ring::digest::digest(self.hash, &file);
        file.extend(checksum.as_ref());
        file
    }

    fn empty(hash: &'static Algorithm) -> Self {
        Self {
            hash,
            bytes: Vec::new(),
            entries: Vec::new(),
            extensions: Vec::new(),
        }
    }

    fn path(&self, entry: &Entry) -> &[u8] {
        &self.bytes[entry.path.clone()]
    }

    fn id(&self, entry: &Entry) -> &[u8] {
        &self.bytes[entry.start + STAT_FIELDS..][..self.hash.output_len()]
    }

    /// Of a path in conflict, this is the first of its stages.
    fn find(&self, path: &Path) -> Option<usize> {
        let path = path.as_os_str().as_bytes();
        let at = self
            .entries
            .partition_point(|entry| self.path(entry) < path);
        (self.path(self.entries.get(at)?) == path).then_some(at)
    }

    fn read(hash: &'static Algorithm, file: &File, git_dir: Option<&Path>) -> Option<Self> {
        let length = usize::try_from(file.metadata().ok()?.len())
            .ok()
            .filter(|length| *length <= LARGEST)?;
        let mut index = Self {
            bytes: Vec::with_capacity(length),
            ..Self::empty(hash)
        };
        file.take(length as u64)
            .read_to_end(&mut index.bytes)
            .ok()?;
        index.parse(git_dir)?;
        Some(index)
    }

    /// A split index can be read only with the `git_dir` that holds its shared part.
    fn parse(&mut self, git_dir: Option<&Path>) -> Option<()> {
        let end = self.bytes.len().checked_sub(self.hash.output_len())?;
        let [b'D', b'I', b'R', b'C', 0, 0, 0, version @ 2..=4] = *self.bytes.first_chunk()? else {
            return None;
        };
        let mut at = 12;
        for _ in 0..u32_at(&self.bytes, 8)? {
            at = self.parse_entry(at, end, version == 4)?;
        }
        while at < end {
            let length = 8 + u32_at(&self.bytes, at + 4)? as usize;
            self.extensions.push(at..at + length);
            at += length;
        }
        if at != end {
            return None;
        }
        match self
            .extensions
            .iter()
            .find(|range| self.bytes[range.start..].starts_with(b"link"))
        {
            Some(link) => self.join_shared_part(link.start + 8..link.end, git_dir?),
            None => Some(()),
        }
    }

    /// Gives the start of the next entry.
    fn parse_entry(&mut self, start: usize, end: usize, is_compressed: bool) -> Option<usize> {
        let file = &self.bytes[..end];
        let u16_at = |at: usize| Some(u16::from_be_bytes(*file.get(at..)?.first_chunk()?));
        let mut at = start + STAT_FIELDS + self.hash.output_len();
        let flags = u16_at(at)?;
        at += 2;
        let mut more_flags = 0;
        if flags & HAS_MORE_FLAGS != 0 {
            more_flags = u16_at(at)?;
            at += 2;
        }
        let mut shared = 0..0;
        if is_compressed {
            // The path is the one before it, less some bytes at its end, and then what stands here.
            let previous = self.entries.last().map_or(0..0, |entry| entry.path.clone());
            let dropped = read_number(file, &mut at)?;
            shared = previous.start..previous.start + previous.len().checked_sub(dropped)?;
        }
        let mut path = at..at + memchr::memchr(0, file.get(at..)?)?;
        let next = if is_compressed {
            path.end + 1
        } else {
            start + padded(path.end - start)
        };
        if !shared.is_empty() {
            let spelled_at = self.bytes.len();
            self.bytes.extend_from_within(shared);
            self.bytes.extend_from_within(path);
            path = spelled_at..self.bytes.len();
        }
        self.entries.push(Entry {
            start,
            flags,
            more_flags,
            path,
        });
        (self.bytes.len() <= LARGEST).then_some(next)
    }

    /// The first entries of a split index replace some of the shared part's, and the rest are added.
    fn join_shared_part(&mut self, link: Range<usize>, git_dir: &Path) -> Option<()> {
        let (id, mut bitmaps) = self.bytes[link].split_at_checked(self.hash.output_len())?;
        if id.iter().all(|byte| *byte == 0) {
            return Some(());
        }
        let file = open(&git_dir.join(format!("sharedindex.{}", hex::encode(id))))?;
        let shared = Self::read(self.hash, &file, None)?;
        let deleted = read_bitmap(&mut bitmaps, shared.entries.len())?;
        let replaced = read_bitmap(&mut bitmaps, shared.entries.len())?;
        let offset = self.bytes.len();
        self.bytes.extend(shared.bytes);
        let mut own = std::mem::take(&mut self.entries).into_iter();
        let mut entries = Vec::new();
        for (position, entry) in shared.entries.into_iter().enumerate() {
            let path = entry.path.start + offset..entry.path.end + offset;
            let entry = if replaced[position] {
                own.next()?
            } else {
                Entry {
                    start: entry.start + offset,
                    ..entry
                }
            };
            if !deleted[position] {
                entries.push(Entry { path, ..entry });
            }
        }
        entries.extend(own);
        let stage = |entry: &Entry| entry.flags >> 12 & 3;
        entries.sort_by_key(|entry| (self.path(entry), stage(entry)));
        self.entries = entries;
        Some(())
    }
}

pub fn blob_id(is_sha256: bool, content: &[u8]) -> ObjectId {
    let mut blob = Context::new(if is_sha256 {
        &SHA256
    } else {
        &SHA1_FOR_LEGACY_USE_ONLY
    });
    blob.update(format!("blob {}\0", content.len()).as_bytes());
    blob.update(content);
    hex::encode(blob.finish())
}

/// An entry ends in one to eight NULs, at a multiple of eight bytes.
fn padded(length: usize) -> usize {
    (length + 8) & !7
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Seven bits a byte, most significant first, with one added at each continuation.
fn read_number(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut number = 0;
    for byte in bytes.get(*at..)?.iter().take(3) {
        *at += 1;
        number = number << 7 | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number += 1;
    }
    None
}

/// Takes an EWAH bitmap off `bytes`, and gives its first `length` bits.
fn read_bitmap(bytes: &mut &[u8], length: usize) -> Option<Vec<bool>> {
    let size = 8 * u32_at(bytes, 4)? as usize;
    let (words, _) = bytes.get(8..8 + size)?.as_chunks();
    *bytes = bytes.get(8 + size + 4..)?;
    let mut words = words.iter().map(|word| u64::from_be_bytes(*word));
    let mut bits = Vec::new();
    // A marker stands for a run of words with one bit throughout, and counts the plain words after it.
    while bits.len() < length
        && let Some(marker) = words.next()
    {
        let run = 64 * (marker >> 1 & 0xffff_ffff) as usize;
        bits.resize(length.min(bits.len() + run), marker & 1 == 1);
        for word in words.by_ref().take((marker >> 33) as usize) {
            bits.extend((0..64).map(|bit| word >> bit & 1 == 1));
        }
    }
    bits.resize(length, false);
    Some(bits)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    fn git(folder: &Path, arguments: &str, input: &str) -> String {
        let mut git = Command::new("git");
        git.current_dir(folder)
            .env_clear()
            .args(arguments.split(' '))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = git.stderr(Stdio::null()).spawn().unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "git {arguments}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    #[test]
    fn reading_and_writing_agree_with_git_in_every_index_format() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut name = |longest| {
            (0..random.usize(1..longest))
                .map(|_| random.alphanumeric())
                .collect::<String>()
        };
        let paths: Vec<String> = (0..3000)
            .map(|number| format!("{}-{number}/{}", name(4), name(200)))
            .collect();
        for (hash, format) in [
            ("sha1", "--index-version=2"),
            ("sha256", "--index-version=2"),
            ("sha1", "--index-version=4"),
            ("sha1", "--split-index"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path();
            git(top, &format!("init --object-format={hash}"), "");
            let id = git(top, "hash-object -w --stdin", "content");
            let lines: String = paths[..2900]
                .iter()
                .map(|path| format!("100644 {id}\t{path}\n"))
                .collect();
            git(top, "update-index --index-info", &lines);
            git(top, &format!("update-index {format}"), "");
            git(
                top,
                &format!("update-index --skip-worktree {}", paths[10]),
                "",
            );
            git(
                top,
                &format!("update-index --force-remove {}", paths[20]),
                "",
            );
            git(
                top,
                &format!("update-index --add --cacheinfo 100644,{id},{}", paths[2950]),
                "",
            );

            let mut index = Index::of(&Repository::at(top, top).unwrap());
            assert_eq!(index.id_for(b"content"), id);
            for (number, path) in paths.iter().map(Path::new).enumerate() {
                let is_tracked = (number < 2900 && number != 20) || number == 2950;
                assert_eq!(
                    index.id_of(path),
                    is_tracked.then(|| id.clone()),
                    "{format} {number}"
                );
                assert_eq!(index.tracks(path.parent().unwrap()), is_tracked);
                assert_eq!(index.skips(path), number == 10);
            }

            index.set_skipped(paths[10].as_ref(), false);
            index.set_skipped(paths[30].as_ref(), true);
            git(
                top,
                &format!("update-index --no-skip-worktree {}", paths[10]),
                "",
            );
            git(
                top,
                &format!("update-index --skip-worktree {}", paths[30]),
                "",
            );
            let expected = git(top, "ls-files -t --stage", "");
            std::fs::write(top.join(".git/index"), index.to_bytes()).unwrap();
            assert_eq!(git(top, "ls-files -t --stage", ""), expected);
            git(top, "fsck", "");
        }
    }
}
