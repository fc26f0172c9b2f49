//! Java reads its roots from a key store of its own format, JKS, and heeds no variable quietly.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha1::{Digest, Sha1};

const MAGIC_AND_VERSION: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const TRUSTED_CERTIFICATE: u32 = 2;
/// The store ends with a hash that starts from its password, "changeit" in UTF-16, and this phrase.
const SEAL: &[u8] = b"\0c\0h\0a\0n\0g\0e\0i\0tMighty Aphrodite";

/// A store that trusts the certificates in a PEM text.
pub fn store(pem: &str) -> Result<Vec<u8>> {
    let encoded: Vec<&str> =
        pem.split("-----BEGIN CERTIFICATE-----").skip(1).filter_map(|rest| rest.split('-').next()).collect();
    let mut store = Vec::with_capacity(pem.len());
    store.extend(MAGIC_AND_VERSION.into_iter().chain((encoded.len() as u32).to_be_bytes()));
    for (number, lines) in encoded.into_iter().enumerate() {
        let certificate = BASE64_STANDARD.decode(lines.lines().collect::<String>())?;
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
