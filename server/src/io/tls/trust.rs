//! Which peers' certificates are trusted, for clients and for a primary.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};

/// What `tls-ca-cert-file` and `tls-ca-cert-dir` hold.
#[derive(Debug)]
pub struct Authorities {
    pub roots: Arc<RootCertStore>,
    pub certificates: Vec<CertificateDer<'static>>,
}

impl Authorities {
    /// Whether `error` can be ignored, because its only objection is that the peer presents one of
    /// the trusted authorities' own certificates.
    ///
    /// `openssl req -x509` marks a self-signed certificate as an authority, and webpki refuses an
    /// authority's certificate from a peer. Ignoring that is safe: webpki has checked the dates by
    /// then, and the handshake still proves that the peer has the private key.
    pub fn excuse(&self, certificate: &CertificateDer<'_>, error: &Error) -> bool {
        let Error::InvalidCertificate(CertificateError::Other(other)) = error else { return false };
        matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
            && self.certificates.iter().any(|trusted| trusted == certificate)
    }
}

/// The usual check of clients, with [`Authorities::excuse`].
#[derive(Debug)]
pub struct Clients {
    pub usual: Arc<dyn ClientCertVerifier>,
    pub authorities: Authorities,
}

impl ClientCertVerifier for Clients {
    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.usual.verify_client_cert(certificate, intermediates, now) {
            Err(error) if self.authorities.excuse(certificate, &error) => {
                Ok(ClientCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn client_auth_mandatory(&self) -> bool {
        self.usual.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.usual.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
