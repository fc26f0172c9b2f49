//! Looking a path up in git's index, in a time that barely depends on the size of the index.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::config::parse;
use super::{Repository, open, read};
use crate::digest::Digest;

const HEADER: u64 = 12;
/// Times, device, inode, mode, owner and size, which come before an entry's object id.
const STAT_FIELDS: usize = 40;
/// Holds the start of an entry wherever it is laid, and then all of that entry.
const WINDOW: usize = 2 * (libc::PATH_MAX as usize + 128);

/// A missing or damaged index tracks nothing.
pub struct Index {
    /// More than one if the index is split.
    files: Vec<File>,
    id_length: usize,
}

#[derive(Default)]
struct Entry {
    /// Its mode and flags.
    marks: [u8; 8],
    path: Vec<u8>,
    id: Vec<u8>,
}

impl Index {
    pub fn of(repository: &Repository) -> Self {
        let config = parse(&read(&repository.common.join("config")).unwrap_or_default()).entries;
        let is_sha256 = config
            .iter()
            .any(|entry| entry.is("extensions", "objectformat") && entry.value == b"sha256");
        let beside = fs::read_dir(&repository.git_dir)
            .into_iter()
            .flatten()
            .flatten()
            .take(256);
        let shared = beside
            .filter(|entry| entry.file_name().as_bytes().starts_with(b"sharedindex."))
            .map(|e| e.path());
        let files = [repository.git_dir.join("index")]
            .into_iter()
            .chain(shared)
            .filter_map(|path| open(&path));
        Self {
            files: files.collect(),
            id_length: if is_sha256 { 32 } else { 20 },
        }
    }

    /// Whether a file at `path`, or any below it, is tracked.
    pub fn tracks(&self, path: &Path) -> bool {
        let folder = [path.as_os_str().as_bytes(), b"/"].concat();
        let mut next = self
            .files
            .iter()
            .filter_map(|file| self.first_from(file, &folder));
        self.id_of(path).is_some() || next.any(|entry| entry.path.starts_with(&folder))
    }

    /// Whether `path` is tracked with exactly this content.
    pub fn has_content(&self, path: &Path, content: &[u8]) -> bool {
        let mut blob = Context::new(if self.id_length == 32 {
            &SHA256
        } else {
            &SHA1_FOR_LEGACY_USE_ONLY
        });
        blob.update(format!("blob {}\0", content.len()).as_bytes());
        blob.update(content);
        self.id_of(path)
            .is_some_and(|id| id == blob.finish().as_ref())
    }

    /// A digest of what an index file stages, without the times and inodes that `git status` refreshes.
    pub fn essence(mut file: &File) -> Option<Digest> {
        let mut header = [0; HEADER as usize];
        file.read_exact_at(&mut header, 0).ok()?;
        let [b'D', b'I', b'R', b'C', 0, 0, 0, version @ 2..=4, count @ ..] = header else {
            return None;
        };
        [20, 32].into_iter().find_map(|id_length| {
            file.seek(SeekFrom::Start(HEADER)).ok()?;
            let (index, mut reader) = (
                Self {
                    files: Vec::new(),
                    id_length,
                },
                BufReader::new(file),
            );
            let (mut entry, mut staged) = (Entry::default(), Context::new(&SHA256));
            for _ in 0..u32::from_be_bytes(count) {
                index.read_entry(&mut reader, version == 4, &mut entry)?;
                [&entry.marks[..], &entry.id, &entry.path]
                    .iter()
                    .for_each(|part| staged.update(part));
            }
            // The rest of a split index is in another file.
            let mut next = [0; 4];
            (reader.read_exact(&mut next).is_ok() && next != *b"link")
                .then(|| Digest::of(staged.finish()))
        })
    }

    fn id_of(&self, path: &Path) -> Option<Vec<u8>> {
        let path = path.as_os_str().as_bytes();
        self.files
            .iter()
            .filter_map(|file| self.first_from(file, path))
            .find(|entry| entry.path == path)
            .map(|e| e.id)
    }

    /// The first entry that does not sort before `wanted`.
    fn first_from(&self, mut file: &File, wanted: &[u8]) -> Option<Entry> {
        let mut header = [0; 8];
        file.read_exact_at(&mut header, 0).ok()?;
        let [b'D', b'I', b'R', b'C', 0, 0, 0, version @ 2..=4] = header else {
            return None;
        };
        // Version 4 spells each path as a change to the one before, so it is read from the start.
        let start = if version == 4 {
            HEADER
        } else {
            self.bisect(file, wanted)?
        };
        file.seek(SeekFrom::Start(start)).ok()?;
        let (mut reader, mut entry) = (BufReader::new(file), Entry::default());
        loop {
            self.read_entry(&mut reader, version == 4, &mut entry)?;
            if entry.path.as_slice() >= wanted {
                return Some(entry);
            }
        }
    }

    /// The offset of an entry shortly before `wanted`. Entries start every multiple of 8 bytes at
    /// most, and a path cannot pass for the start of one, whose mode has zero bytes in it.
    fn bisect(&self, file: &File, wanted: &[u8]) -> Option<u64> {
        let (mut low, mut high) = (HEADER, file.metadata().ok()?.len());
        let (mut window, mut entry) = ([0; WINDOW], Entry::default());
        while high.saturating_sub(low) > WINDOW as u64 {
            let middle = low + (high - low) / 16 * 8;
            let filled = file.read_at(&mut window, middle).ok()?;
            let mut starts = (0..filled / 2).step_by(8);
            match starts.find(|at| {
                self.read_entry(&mut &window[*at..filled], false, &mut entry)
                    .is_some()
            }) {
                Some(at) if entry.path.as_slice() < wanted => low = middle + at as u64,
                _ => high = middle,
            }
        }
        Some(low)
    }

    /// Reads over `entry`, which holds the one before. `None` if no entry starts here.
    fn read_entry(
        &self,
        reader: &mut impl BufRead,
        is_compressed: bool,
        entry: &mut Entry,
    ) -> Option<()> {
        let mut fixed = [0; STAT_FIELDS + 32 + 2];
        let fixed = &mut fixed[..STAT_FIELDS + self.id_length + 2];
        reader.read_exact(fixed).ok()?;
        let mode = u32::from_be_bytes(fixed[24..28].try_into().ok()?);
        let flags = u16::from_be_bytes(*fixed.last_chunk()?);
        matches!(mode, 0o100644 | 0o100755 | 0o120000 | 0o160000 | 0o040000).then_some(())?;
        let more_flags = if flags & 0x4000 == 0 { 0 } else { 2 };
        entry.marks = (u64::from(mode) << 32 | u64::from(flags) << 16).to_be_bytes();
        reader
            .read_exact(&mut entry.marks[6..][..more_flags])
            .ok()?;
        let shared = if is_compressed {
            entry.path.len().checked_sub(read_number(reader)?)?
        } else {
            0
        };
        entry.path.truncate(shared);
        reader
            .take(libc::PATH_MAX as u64)
            .read_until(0, &mut entry.path)
            .ok()?;
        (entry.path.pop() == Some(0) && entry.path.len() == usize::from(flags & 0xfff))
            .then_some(())?;
        let padding = if is_compressed {
            0
        } else {
            7 - (fixed.len() + more_flags + entry.path.len()) % 8
        };
        reader.read_exact(&mut [0; 7][..padding]).ok()?;
        fixed[STAT_FIELDS..][..self.id_length].clone_into(&mut entry.id);
        Some(())
    }
}

/// Seven bits a byte, most significant first, with one added at each continuation.
fn read_number(reader: &mut impl BufRead) -> Option<usize> {
    let mut number = 0;
    for byte in reader.bytes().take(3) {
        let byte = byte.ok()?;
        number = number << 7 | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number += 1;
    }
    None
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
    fn lookups_agree_with_git_in_every_index_format() {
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
            let lines: String = paths
                .iter()
                .step_by(2)
                .map(|path| format!("100644 {id}\t{path}\n"))
                .collect();
            git(top, "update-index --index-info", &lines);
            git(
                top,
                &format!("update-index --skip-worktree {}", paths[10]),
                "",
            );
            git(top, &format!("update-index {format}"), "");

            let index = Index::of(&Repository::at(top, top).unwrap());
            for (number, path) in paths.iter().map(Path::new).enumerate().step_by(15) {
                assert_eq!(index.tracks(path), number % 2 == 0, "{format} {path:?}");
                assert_eq!(index.tracks(path.parent().unwrap()), number % 2 == 0);
                assert_eq!(index.has_content(path, b"content"), number % 2 == 0);
                assert!(!index.has_content(path, b"other"));
            }
        }
    }
}
