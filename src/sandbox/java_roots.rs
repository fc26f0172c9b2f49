//! Java reads its roots from a key store of its own format, JKS, and heeds no variable quietly.
//!
//! It is written through small buffers: memory for a whole list of roots costs more than the work on it.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memchr_iter;
use sha1::{Digest, Sha1};

const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const TRUSTED_CERTIFICATE: u32 = 2;
/// The store ends with a hash that starts from its password, "changeit" in UTF-16, and this phrase.
const SEAL: &[u8] = b"\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite";
const BUFFER: usize = 16 << 10;

/// Makes an empty file a store that trusts the certificates in a PEM text.
pub fn write(mut store: &File, pem: impl Read) -> Result<()> {
    let mut entries = BufWriter::with_capacity(BUFFER, store);
    entries.write_all(&[&MAGIC_AND_VERSION[..], &[0; 4]].concat())?;
    let mut count = 0u32;
    each_certificate(BufReader::with_capacity(BUFFER, pem), |certificate| {
        let alias = counted(&count.to_string());
        let date = [0; 8];
        let length = (certificate.len() as u32).to_be_bytes();
        for field in [
            &TRUSTED_CERTIFICATE.to_be_bytes(),
            &alias[..],
            &date,
            &counted("X.509"),
            &length,
            certificate,
        ] {
            entries.write_all(field)?;
        }
        count += 1;
        Ok(())
    })?;
    entries.into_inner().map_err(|error| error.into_error())?;
    store.write_all_at(&count.to_be_bytes(), MAGIC_AND_VERSION.len() as u64)?;
    store.rewind()?;
    let mut seal = Sha1::new().chain_update(SEAL);
    let mut written = BufReader::with_capacity(BUFFER, store);
    while !written.fill_buf()?.is_empty() {
        seal.update(written.buffer());
        written.consume(BUFFER);
    }
    Ok(store.write_all(&seal.finalize())?)
}

/// Base64 has no dash, so a certificate is the first piece between dashes after its label.
fn each_certificate(
    mut pem: impl BufRead,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut piece = Vec::new();
    let mut joined = Vec::new();
    let mut follows_label = false;
    while pem.read_until(b'-', &mut piece)? > 0 {
        if piece != b"-" {
            if follows_label {
                joined.clear();
                let mut start = 0;
                for end in memchr_iter(b'\n', &piece) {
                    joined.extend_from_slice(piece[start..end].trim_ascii());
                    start = end;
                }
                take(&BASE64_STANDARD.decode(&joined)?)?;
            }
            follows_label = piece == b"BEGIN CERTIFICATE-";
        }
        piece.clear();
    }
    Ok(())
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn store_holds_every_certificate_and_its_seal() {
        let block = |label: &str, bytes: &[u8]| {
            format!(
                "# A-B\r\n-----BEGIN {label}-----\r\n{}\r\n-----END {label}-----\n",
                BASE64_STANDARD.encode(bytes)
            )
        };
        let large = [7; 3 * BUFFER];
        let pem = block("CERTIFICATE", &large)
            + &block("X509 CRL", b"other")
            + &block("CERTIFICATE", b"last");
        let file = tempfile::NamedTempFile::new().unwrap();

        write(file.as_file(), pem.as_bytes()).unwrap();

        let entry = |alias: &[u8], bytes: &[u8]| {
            [
                b"\0\0\0\x02\0\x01",
                alias,
                &[0; 8],
                b"\0\x05X.509",
                &(bytes.len() as u32).to_be_bytes(),
                bytes,
            ]
            .concat()
        };
        let body = [
            &MAGIC_AND_VERSION[..],
            &[0, 0, 0, 2],
            &entry(b"0", &large),
            &entry(b"1", b"last"),
        ]
        .concat();
        let seal = Sha1::digest([SEAL, &body].concat());
        assert!(std::fs::read(file.path()).unwrap() == [&body, &seal[..]].concat());
    }
}
