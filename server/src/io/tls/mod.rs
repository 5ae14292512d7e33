//! TLS for clients, through rustls.

mod outgoing;
mod trust;

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::RwLock;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{RootCertStore, ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf, Take, join};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedReadHalf;
use tokio_rustls::TlsAcceptor;

pub use self::outgoing::{connector, explain, for_etcd};
use self::trust::{Authorities, Clients};
use crate::io::Stream;
use crate::settings::{ClientCertificates, Settings};

/// The most that a client may send during the handshake: twice a chain of four large certificates.
const HANDSHAKE_BYTES_MAX: u64 = 16 << 10;

/// The largest PEM file that is read: several times a bundle of all public authorities.
const FILE_BYTES_MAX: u64 = 4 << 20;

/// The kinds of key that the `ring` crate can sign and verify with.
const KEY_KINDS: &str = "RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519";

/// The server's TLS configuration, or `None` if there is no `tls-port`.
pub type Config = Option<Arc<ServerConfig>>;

/// The configuration that new connections get.
#[derive(Default)]
pub struct Tls(RwLock<Config>);

impl Tls {
    pub fn replace(&self, config: Config) -> Config {
        std::mem::replace(&mut self.0.write(), config)
    }

    pub async fn handshake(&self, stream: TcpStream) -> io::Result<impl Stream + use<>> {
        let config = self.0.read().clone().ok_or(io::ErrorKind::Unsupported)?;
        let (reader, writer) = stream.into_split();
        let metered =
            join(Metered { reader: reader.take(HANDSHAKE_BYTES_MAX), has_paused: false }, writer);
        let mut stream = TlsAcceptor::from(config).accept(metered).await?;
        stream.get_mut().0.reader_mut().reader.set_limit(u64::MAX);
        Ok(stream)
    }
}

/// A reader that fails a handshake which needs more than [`HANDSHAKE_BYTES_MAX`] bytes.
///
/// The acceptor reads on into the first request until a read has to wait, and only then notices that
/// the handshake is over. So the first read at the limit waits, and only a second one is an error.
struct Metered {
    reader: Take<OwnedReadHalf>,
    has_paused: bool,
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.reader.limit() > 0 {
            Pin::new(&mut self.reader).poll_read(cx, buffer)
        } else if std::mem::replace(&mut self.has_paused, true) {
            Poll::Ready(Err(io::Error::other("the client sent too much")))
        } else {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    }
}

/// Reads the certificates and the key afresh.
pub fn load(settings: &Settings) -> Result<Config> {
    if settings.links_use_tls() {
        connector(settings)?;
    }
    if settings.tls_port == 0 {
        return Ok(None);
    }
    let needed = |name, path| settings.locate(path).ok_or(anyhow!("tls-port needs {name}"));
    let chain = certificates(&needed("tls-cert-file", &settings.tls_cert_file)?)?;
    let provider = Arc::new(provider(&settings.tls_ciphersuites)?);
    let key = private_key(&needed("tls-key-file", &settings.tls_key_file)?, &provider)?;

    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(&settings.tls_protocols)?)?;
    let builder = if settings.tls_auth_clients == ClientCertificates::Ignored {
        builder.with_no_client_auth()
    } else {
        let authorities = authorities(settings, "tls-auth-clients")?;
        let mut usual =
            WebPkiClientVerifier::builder_with_provider(authorities.roots.clone(), provider);
        if settings.tls_auth_clients == ClientCertificates::Optional {
            usual = usual.allow_unauthenticated();
        }
        builder.with_client_cert_verifier(Arc::new(Clients { usual: usual.build()?, authorities }))
    };
    let mut config = builder
        .with_single_cert(chain, key)
        .context("tls-cert-file must hold an X.509 v3 certificate for the key in tls-key-file")?;
    config.ignore_client_order = settings.tls_prefer_server_ciphers;
    if !settings.tls_session_caching {
        config.session_storage = Arc::new(NoServerSessionStorage {});
    }
    Ok(Some(Arc::new(config)))
}

fn versions(names: &str) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let mut versions = Vec::new();
    for name in names.split_whitespace() {
        match name.to_ascii_lowercase().as_str() {
            // These old versions are accepted in the setting but never offered: the setting only
            // permits a version.
            "tlsv1" | "tlsv1.1" => {}
            "tlsv1.2" => versions.push(&TLS12),
            "tlsv1.3" => versions.push(&TLS13),
            _ => bail!("tls-protocols: {name:?} is not a protocol such as TLSv1.2 or TLSv1.3"),
        }
    }
    if names.trim().is_empty() {
        versions = vec![&TLS13, &TLS12];
    }
    ensure!(!versions.is_empty(), "tls-protocols must allow TLSv1.2 or TLSv1.3");
    Ok(versions)
}

/// `names` chooses and orders the suites of TLS 1.3. As in OpenSSL, unknown ones are skipped.
pub fn provider(names: &str) -> Result<CryptoProvider> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
    let mut provider = ring::default_provider();
    if !names.is_empty() {
        let is_named = |suite: &SupportedCipherSuite, name: &str| {
            let ours = suite.suite().as_str().and_then(|ours| ours.strip_prefix("TLS13_"));
            ours.is_some() && ours == name.trim().strip_prefix("TLS_")
        };
        let all = std::mem::take(&mut provider.cipher_suites);
        let chosen = names.split(':').filter_map(|name| all.iter().find(|it| is_named(it, name)));
        provider.cipher_suites.extend(chosen);
        ensure!(!provider.cipher_suites.is_empty(), "tls-ciphersuites names no supported suite");
        provider.cipher_suites.extend(all.iter().filter(|suite| suite.tls13().is_none()));
    }
    Ok(provider)
}

fn authorities(settings: &Settings, purpose: &str) -> Result<Authorities> {
    let mut files: Vec<_> = settings.locate(&settings.tls_ca_cert_file).into_iter().collect();
    if let Some(dir) = settings.locate(&settings.tls_ca_cert_dir) {
        files.extend(hashed_files(&dir).with_context(|| format!("cannot read {dir:?}"))?);
    }
    ensure!(
        !files.is_empty(),
        "{purpose} needs tls-ca-cert-file, or a tls-ca-cert-dir prepared with `openssl rehash`"
    );
    let (mut roots, mut all) = (RootCertStore::empty(), Vec::new());
    for file in files {
        for certificate in certificates(&file)? {
            roots.add(certificate.clone()).with_context(|| format!("bad authority in {file:?}"))?;
            all.push(certificate);
        }
    }
    Ok(Authorities { roots: roots.into(), certificates: all })
}

/// The files in `dir` with hashed names like `9d66eef0.0`. OpenSSL trusts only these, so this
/// server must trust no others when it is given Redis's folder.
fn hashed_files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let is_hashed = |name: &str| {
        name.split_once('.').is_some_and(|(hash, number)| {
            hash.len() == 8
                && u32::from_str_radix(hash, 16).is_ok()
                && number.parse::<u32>().is_ok()
        })
    };
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(is_hashed) {
            files.push(entry.path());
        }
    }
    Ok(files)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    let found = found.ok().filter(|certificates| !certificates.is_empty());
    found.with_context(|| format!("{path:?} holds no certificate in PEM format"))
}

fn private_key(path: &Path, provider: &CryptoProvider) -> Result<PrivateKeyDer<'static>> {
    // The parser's error is discarded, because it may quote the private key.
    let key = PrivateKeyDer::from_pem_slice(&read(path)?)
        .map_err(|_| anyhow!("{path:?} holds no unencrypted private key in PEM format"))?;
    let is_usable = provider.key_provider.load_private_key(key.clone_key()).is_ok();
    ensure!(is_usable, "{path:?} holds an unsupported kind of key: it must be {KEY_KINDS}");
    Ok(key)
}

/// Reads a regular file. A pipe or device could block, and `CONFIG SET` holds the execution lock.
fn read(path: &Path) -> Result<Vec<u8>> {
    let failure = || format!("cannot read {path:?}");
    let metadata = fs::metadata(path).with_context(failure)?;
    ensure!(metadata.is_file() && metadata.len() <= FILE_BYTES_MAX, "{path:?} is not a PEM file");
    fs::read(path).with_context(failure)
}
