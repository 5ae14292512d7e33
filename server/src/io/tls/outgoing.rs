//! TLS for the connections that this server opens.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    AlertDescription, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme,
};
use tokio_rustls::TlsConnector;

use super::{Authorities, KEY_KINDS, authorities, certificates, private_key, provider, versions};
use crate::settings::Settings;

/// Makes a connector, reading the certificates and the key afresh.
pub fn connector(settings: &Settings) -> Result<TlsConnector> {
    let provider = Arc::new(provider(&settings.tls_ciphersuites)?);
    let verifier = SignedByAuthority {
        authorities: authorities(settings, "tls-replication")?,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(&settings.tls_protocols)?)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let own_files = match settings.locate(&settings.tls_client_cert_file) {
        Some(chain) => Some((chain, &settings.tls_client_key_file)),
        None => settings.locate(&settings.tls_cert_file).map(|it| (it, &settings.tls_key_file)),
    };
    let own_files = own_files.map(|(chain, key)| (chain, settings.locate(key)));
    Ok(Arc::new(identify(builder, own_files, &provider)?).into())
}

/// The configuration for etcd, whose certificate must also name its host.
pub fn for_etcd(settings: &Settings) -> Result<ClientConfig> {
    let (provider, mut roots) = (Arc::new(provider("")?), RootCertStore::empty());
    if settings.cluster_etcd.iter().any(|url| url.starts_with("https:")) {
        let file = (settings.locate(&settings.cluster_etcd_ca_file))
            .context("an https URL in cluster-etcd needs cluster-etcd-ca-file")?;
        roots.add_parsable_certificates(certificates(&file)?);
    }
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let chain = settings.locate(&settings.cluster_etcd_cert_file);
    identify(
        builder,
        chain.map(|it| (it, settings.locate(&settings.cluster_etcd_key_file))),
        &provider,
    )
}

/// Has the client show the certificate in the first file, with the key in the second.
fn identify(
    builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    files: Option<(PathBuf, Option<PathBuf>)>,
    provider: &CryptoProvider,
) -> Result<ClientConfig> {
    let Some((chain, key)) = files else { return Ok(builder.with_no_client_auth()) };
    let key = key.with_context(|| format!("{chain:?} needs its key"))?;
    builder
        .with_client_auth_cert(certificates(&chain)?, private_key(&key, provider)?)
        .with_context(|| format!("{chain:?} must hold a certificate for {key:?}"))
}

/// Adds the likely causes to a failed handshake, since the other server's alert names none.
pub fn explain(error: io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::AlertReceived(AlertDescription::HandshakeFailure)) => anyhow!(
            "{error}: the other server must share a cipher suite, and its key must be {KEY_KINDS}"
        ),
        _ => error.into(),
    }
}

/// Checks that an authority has signed the server's certificate. As in Redis, its names are not
/// compared with the host: Sentinel gives a replica a bare address, which certificates seldom list.
#[derive(Debug)]
struct SignedByAuthority {
    authorities: Authorities,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for SignedByAuthority {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let outcome = verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(certificate)?,
            &self.authorities.roots,
            intermediates,
            now,
            self.algorithms.all,
        );
        match outcome {
            Err(error) if !self.authorities.excuse(certificate, &error) => Err(error),
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
