//! The roots that the parent trusts, and that the sandbox's bundle starts with.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::state::files;
use crate::text;

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The host's bundle: the one that `SSL_CERT_FILE` names, or else the distribution's.
pub fn system_bundle() -> Option<PathBuf> {
    let chosen = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    chosen.into_iter().chain(SYSTEM_BUNDLES.map(PathBuf::from)).find(|path| path.is_file())
}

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

pub(super) fn trusted(extra: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for path in system_bundle().as_deref().into_iter().chain(extra) {
        roots.add_parsable_certificates(certificates(path)?);
    }
    Ok(roots)
}
