//! Java reads its roots from a key store of its own format, JKS, and heeds no variable quietly.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::{memchr, memchr_iter, memmem};
use sha1::{Digest, Sha1};

const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const TRUSTED_CERTIFICATE: u32 = 2;
/// The store ends with a hash that starts from its password, "changeit" in UTF-16, and this phrase.
const SEAL: &[u8] = b"\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite";
const BEGIN: &[u8] = b"-----BEGIN CERTIFICATE-----";

/// A store that trusts the certificates in some PEM texts.
pub fn store(texts: &[&[u8]]) -> Result<Vec<u8>> {
    let after_begin = texts.iter().flat_map(|pem| memmem::find_iter(pem, BEGIN).map(|at| &pem[at + BEGIN.len()..]));
    let encoded: Vec<&[u8]> = after_begin.filter_map(|rest| Some(&rest[..memchr(b'-', rest)?])).collect();
    let mut store = Vec::with_capacity(texts.iter().map(|pem| pem.len()).sum());
    store.extend(MAGIC_AND_VERSION.into_iter().chain((encoded.len() as u32).to_be_bytes()));
    let mut joined = Vec::new();
    for (number, lines) in encoded.into_iter().enumerate() {
        joined.clear();
        let mut start = 0;
        for end in memchr_iter(b'\n', lines) {
            joined.extend_from_slice(lines[std::mem::replace(&mut start, end)..end].trim_ascii());
        }
        let certificate = BASE64_STANDARD.decode(&joined)?;
        let (alias, date) = (counted(&number.to_string()), [0; 8]);
        let length = (certificate.len() as u32).to_be_bytes();
        for field in [&TRUSTED_CERTIFICATE.to_be_bytes(), &alias[..], &date, &counted("X.509"), &length, &certificate] {
            store.extend_from_slice(field);
        }
    }
    store.extend(Sha1::new().chain_update(SEAL).chain_update(&store).finalize());
    Ok(store)
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}
