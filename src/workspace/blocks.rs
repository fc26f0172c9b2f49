//! A file's content as its blocks that are not all zeros, so that a hole costs nothing to hash, store or copy.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

pub const BLOCK: usize = 64 << 10;
/// A block's offset and length. A last header, with no length, has the size of the file.
const HEADER: usize = 12;

/// BLAKE3, of the stream that [`encode`] gives.
pub type Hash = [u8; 32];

/// Gives `sink` the first `size` bytes of a file, piece by piece, and gives their hash.
pub fn encode(
    file: &File,
    size: u64,
    mut sink: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<Hash> {
    let mut hasher = blake3::Hasher::new();
    let mut frame = vec![0; HEADER + size.min(BLOCK as u64) as usize];
    let mut emit = |frame: &mut [u8], offset: u64| {
        let length = (frame.len() - HEADER) as u32;
        frame[..8].copy_from_slice(&offset.to_le_bytes());
        frame[8..HEADER].copy_from_slice(&length.to_le_bytes());
        let (header, data) = frame.split_at(HEADER);
        // By itself a block is whole chunks, which hash several times faster.
        hasher.update(header).update(blake3::hash(data).as_bytes());
        sink(frame)
    };
    let mut offset = 0;
    while offset < size {
        let wanted = (size - offset).min(BLOCK as u64) as usize;
        let length = read_fully(file, &mut frame[HEADER..][..wanted], offset)?;
        if frame[HEADER..][..length].iter().any(|byte| *byte != 0) {
            emit(&mut frame[..HEADER + length], offset)?;
            offset += BLOCK as u64;
        } else {
            offset = next_data(file, offset + BLOCK as u64)?.unwrap_or(size);
        }
    }
    emit(&mut frame[..HEADER], size)?;
    Ok(hasher.finalize().into())
}

/// Gives `sink` each block with its offset. Gives the size of the file, and the hash of what was read.
pub fn decode(
    mut stream: impl Read,
    mut sink: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<(u64, Hash)> {
    let mut hasher = blake3::Hasher::new();
    let mut data = Vec::new();
    loop {
        let mut offset = [0; 8];
        let mut length = [0; 4];
        stream.read_exact(&mut offset)?;
        stream.read_exact(&mut length)?;
        data.resize((u32::from_le_bytes(length) as usize).min(BLOCK), 0);
        stream.read_exact(&mut data)?;
        hasher
            .update(&offset)
            .update(&length)
            .update(blake3::hash(&data).as_bytes());
        if data.is_empty() {
            return Ok((u64::from_le_bytes(offset), hasher.finalize().into()));
        }
        sink(u64::from_le_bytes(offset), &data)?;
    }
}

pub fn hash(file: &File) -> io::Result<Hash> {
    encode(file, file.metadata()?.len(), |_| Ok(()))
}

/// Copies into an empty file, and leaves holes as holes.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    let size = from.metadata()?.len();
    let mut offset = 0;
    while offset < size
        && let Some(start) = next_data(from, offset)?
    {
        let end = (lseek(from, start as i64, Whence::SeekHole)? as u64).min(size);
        lseek(from, start as i64, Whence::SeekSet)?;
        lseek(to, start as i64, Whence::SeekSet)?;
        io::copy(&mut from.take(end.saturating_sub(start)), &mut &*to)?;
        offset = end.next_multiple_of(BLOCK as u64).max(start + BLOCK as u64);
        // The rest of the last block may hold data again.
        lseek(from, end as i64, Whence::SeekSet)?;
        io::copy(
            &mut from.take(offset.min(size).saturating_sub(end)),
            &mut &*to,
        )?;
    }
    to.set_len(size)
}

/// The start of the first block at or after `offset`, itself the start of one, that is no hole.
fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match lseek(file, offset as i64, Whence::SeekData) {
        Ok(data) => Ok(Some(offset.max(data as u64 / BLOCK as u64 * BLOCK as u64))),
        Err(Errno::ENXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Reads less only if the file has shrunk.
fn read_fully(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_sparse_file_and_its_dense_twin_are_the_same_and_copies_keep_holes() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..40 {
            let [sparse, dense, copied] = [(); 3].map(|()| tempfile::tempfile().unwrap());
            let mut content = vec![0; random.usize(1..40 * BLOCK)];
            sparse.set_len(content.len() as u64).unwrap();
            for _ in 0..random.usize(..4) {
                let at = random.usize(..content.len());
                content[at] = 1;
                sparse.write_all_at(&[1], at as u64).unwrap();
            }
            dense.write_all_at(&content, 0).unwrap();
            copy(&sparse, &copied).unwrap();
            assert!(copied.metadata().unwrap().blocks() * 512 <= 8 * BLOCK as u64);

            let mut stream = Vec::new();
            let encoded = encode(&copied, content.len() as u64, |piece| {
                io::Write::write_all(&mut stream, piece)
            });
            let mut decoded = vec![0; content.len()];
            let read_back = decode(&stream[..], |at, data| {
                decoded[at as usize..][..data.len()].copy_from_slice(data);
                Ok(())
            });
            assert_eq!(
                read_back.unwrap(),
                (content.len() as u64, hash(&dense).unwrap())
            );
            assert_eq!(encoded.unwrap(), hash(&sparse).unwrap());
            assert!(decoded == content);
        }
    }
}
