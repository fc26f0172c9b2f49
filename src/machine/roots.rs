//! The roots that the parent trusts, and that the sandbox's bundle starts with.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::plan::network::system_roots;
use crate::state::files;
use crate::text;

/// The certificates in a PEM file, without any key that lies beside them.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let pem = files::read_limited(std::fs::File::open(path)?, 8 << 20)?;
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
        let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
        ensure!(!found.is_empty(), "it holds no certificate in PEM form");
        Ok(found)
    };
    read().with_context(|| format!("cannot read the roots in {}", text::path(path)))
}

/// The roots that the operator adds to the distribution's: `upstream_ca`, and their own `SSL_CERT_FILE`.
fn extra(upstream_ca: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    let chosen =
        std::env::var_os("SSL_CERT_FILE").and_then(|file| PathBuf::from(file).canonicalize().ok());
    let chosen = chosen
        .filter(|file| Some(file) != system_roots().as_ref())
        .and_then(|file| certificates(&file).ok());
    Ok([chosen, upstream_ca.map(certificates).transpose()?]
        .into_iter()
        .flatten()
        .flatten()
        .collect())
}

/// The same for the sandbox, whose tunnels end at those hosts themselves.
pub fn extra_pem(upstream_ca: Option<&Path>) -> Result<String> {
    Ok(extra(upstream_ca)?.into_iter().map(pem_block).collect())
}

pub(super) fn trusted_pem(upstream_ca: Option<&Path>) -> Result<String> {
    let system = system_roots().as_deref().map(certificates).transpose()?;
    let system: String = system.into_iter().flatten().map(pem_block).collect();
    Ok(system + &extra_pem(upstream_ca)?)
}

fn pem_block(root: CertificateDer) -> String {
    let lines: String = root
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n")
        .collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
