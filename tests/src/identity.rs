//! Certificates for TLS, made anew each time.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tempfile::TempDir;

/// A folder with `ca.crt`, and `leaf.crt` and `leaf.key` that it signed for localhost.
pub struct Identity(TempDir);

impl Identity {
    pub fn new() -> Result<Self> {
        let mut authority = CertificateParams::new([])?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(rcgen::DnType::CommonName, "Test authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let leaf = CertificateParams::new(["localhost".into()])?.signed_by(&key, &authority)?;
        let identity = Self(TempDir::new()?);
        fs::write(identity.path("ca.crt"), authority.pem())?;
        fs::write(identity.path("leaf.crt"), leaf.pem())?;
        fs::write(identity.path("leaf.key"), key.serialize_pem())?;
        Ok(identity)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// For a client that trusts this authority, and shows the certificate of `client`.
    pub fn client_config(&self, client: Option<&Self>) -> Result<Arc<ClientConfig>> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.path("ca.crt"))?)?;
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, as in the server")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let config = match client {
            Some(client) => builder.with_client_auth_cert(
                vec![CertificateDer::from_pem_file(client.path("leaf.crt"))?],
                PrivateKeyDer::from_pem_file(client.path("leaf.key"))?,
            )?,
            None => builder.with_no_client_auth(),
        };
        Ok(Arc::new(config))
    }
}
