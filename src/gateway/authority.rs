//! The run's certificate authority. Its key exists only in the memory of the supervisor and the gateway.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

use crate::policy::host::Host;
use crate::state::files;
use crate::sync::lock;

const DAY: Duration = Duration::from_secs(24 * 3600);
const REMEMBERED_HOSTS: usize = 256;

/// The supervisor makes it, for the sandbox to trust and for each gateway to sign with.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Result<Self> {
        let issuer = CertifiedIssuer::self_signed(authority_params()?, new_key()?)?;
        Ok(Self(issuer))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn key_pem(&self) -> String {
        self.0.key().serialize_pem()
    }
}

fn authority_params() -> Result<CertificateParams> {
    let mut params = params("nemogate run CA")?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

/// Issues the certificates of inspected hosts.
pub struct Certifier {
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Certifier {
    pub fn new(key_pem: &str) -> Result<Self> {
        Ok(Self {
            issuer: Issuer::new(authority_params()?, KeyPair::from_pem(key_pem)?),
            servers: Mutex::default(),
        })
    }

    /// What it takes to answer as `host`.
    pub(super) fn server(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        let mut servers = lock(&self.servers);
        if let Some(server) = servers.get(host) {
            return Ok(server.clone());
        }
        if servers.len() >= REMEMBERED_HOSTS {
            servers.clear();
        }
        let server = Arc::new(self.issue(host)?);
        servers.insert(host.clone(), server.clone());
        Ok(server)
    }

    fn issue(&self, host: &Host) -> Result<ServerConfig> {
        let mut params = params("nemogate gateway")?;
        params.subject_alt_names = match host {
            Host::Name(name) => vec![SanType::DnsName(name.as_str().try_into()?)],
            Host::Address(address) => vec![SanType::IpAddress(*address)],
        };
        if *host == Host::LOOPBACK {
            params
                .subject_alt_names
                .push(SanType::DnsName("localhost".try_into()?));
        }
        // Strict verifiers, Python's among them, want all four.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let server = ServerConfig::builder_with_provider(super::cryptography());
        let mut server = server
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        server.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        // Over loopback a ticket costs a client more to take than resuming would save it.
        server.send_tls13_tickets = 0;
        Ok(server)
    }
}

/// P-256, which every client takes, and which is many times faster than the default P-384.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn params(common_name: &str) -> Result<CertificateParams> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed()?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.serial_number = Some(files::random::<16>()?.to_vec().into());
    (params.not_before, params.not_after) = (now - DAY, now + 365 * DAY);
    Ok(params)
}
