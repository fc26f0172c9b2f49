//! Tests on a block of bytes at a time. They have no branch, so they compile to vector instructions.

pub const BLOCK: usize = 64;

/// The bytes from `at`, with zeros past the end of the text.
#[inline]
pub fn block_at(text: &[u8], at: usize) -> [u8; BLOCK] {
    let rest = &text[at..];
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut last = [0; BLOCK];
        last[..rest.len()].copy_from_slice(rest);
        last
    })
}

/// A bit for each byte that passes the test, the first byte's lowest.
#[inline]
pub fn bits(block: &[u8; BLOCK], test: impl Fn(u8) -> bool) -> u64 {
    /// Moves the low bit of each of eight bytes into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut passes = [0_u8; BLOCK];
    for at in 0..BLOCK {
        passes[at] = test(block[at]).into();
    }
    let eights = passes.as_chunks().0.iter().rev();
    eights.fold(0, |bits, eight| {
        bits << 8 | u64::from_le_bytes(*eight).wrapping_mul(GATHER) >> 56
    })
}

#[inline]
pub fn is_alphanumeric(byte: u8) -> bool {
    ((byte | 0x20).wrapping_sub(b'a') < 26) | (byte.wrapping_sub(b'0') < 10)
}
