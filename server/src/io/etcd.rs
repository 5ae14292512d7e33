//! A client for etcd's JSON gateway, which needs neither gRPC nor `protoc`.
//!
//! No call is repeated here, since the caller must know when a write's outcome is unknown. A failure
//! only moves later calls on to the next endpoint.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use parking_lot::Mutex;
use reqwest::{Client, Response, StatusCode};
use serde_json::{Value, json};

use super::tls;
use crate::settings::Settings;
use crate::settings::text_file::printable;

/// A watch is silent for as long as nothing changes, so only the kernel can tell that it is broken.
const TCP_KEEPALIVE: Duration = Duration::from_secs(5);

/// A key, as of the revision at which it was last written or deleted.
pub struct Pair {
    pub key: String,
    pub value: Option<Vec<u8>>,
    pub lease: u64,
    pub revision: u64,
}

/// All keys with a prefix, as of one revision.
pub struct Listing {
    /// Tells one etcd cluster from another.
    pub store: u64,
    pub revision: u64,
    pub pairs: Vec<Pair>,
}

pub struct Etcd {
    http: Client,
    endpoints: Vec<String>,
    /// The endpoint in use, modulo their number.
    current: AtomicUsize,
    login: Option<Value>,
    token: Mutex<Option<String>>,
    patience: Duration,
}

impl Etcd {
    pub fn new(settings: &Settings, patience: Duration) -> Result<Self> {
        let http = (Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()))
            .tls_backend_preconfigured(tls::for_etcd(settings)?)
            .tcp_keepalive(TCP_KEEPALIVE)
            .tcp_keepalive_interval(TCP_KEEPALIVE);
        let Settings { cluster_etcd_user: name, cluster_etcd_password: password, .. } = settings;
        Ok(Self {
            http: http.build()?,
            endpoints: settings.cluster_etcd.clone(),
            current: fastrand::usize(..settings.cluster_etcd.len()).into(),
            login: (!name.is_empty()).then(|| json!({"name": name, "password": password})),
            token: Mutex::default(),
            patience,
        })
    }

    /// Puts or deletes each key, unless one was last written at another revision than its pair gives.
    /// That of an absent key is 0. Tells whether it did, and lists `prefix` as of just then.
    pub async fn swap(&self, pairs: &[Pair], prefix: &str) -> Result<(bool, Listing)> {
        let (mut compare, mut success) = (Vec::new(), Vec::new());
        for Pair { key, value, lease, revision } in pairs {
            let key = BASE64.encode(key);
            compare.push(json!({"key": key, "target": "MOD", "mod_revision": revision}));
            success.push(match value.as_ref().map(|value| BASE64.encode(value)) {
                Some(value) => json!({"request_put": {"key": key, "value": value, "lease": lease}}),
                None => json!({"request_delete_range": {"key": key}}),
            });
        }
        let list = json!({"request_range": range(prefix)});
        success.push(list.clone());
        let body = json!({"compare": compare, "success": success, "failure": [list]});
        let reply = self.call("kv/txn", &body).await?;
        let last = items(&reply["responses"]).last().context("etcd has sent no listing")?;
        let pairs = items(&last["response_range"]["kvs"]).iter().map(read_pair);
        let listing = Listing {
            store: number(&reply["header"]["cluster_id"]),
            revision: number(&reply["header"]["revision"]),
            pairs: pairs.collect::<Result<_>>()?,
        };
        Ok((reply["succeeded"] == true, listing))
    }

    pub async fn grant_lease(&self, seconds: u64) -> Result<u64> {
        Ok(number(&self.call("lease/grant", &json!({"TTL": seconds})).await?["ID"]))
    }

    /// Tells whether the lease still existed.
    pub async fn renew_lease(&self, lease: u64) -> Result<bool> {
        let reply = self.call("lease/keepalive", &json!({"ID": lease})).await?;
        Ok(number(&streamed(&reply)?["TTL"]) > 0)
    }

    /// Follows the changes to `prefix` after `revision`.
    pub async fn watch(&self, prefix: &str, revision: u64) -> Result<Watch> {
        let mut request = range(prefix);
        request["start_revision"] = (revision + 1).into();
        let body = json!({"create_request": request});
        let endpoint = self.current.load(Relaxed);
        let response = self.attempt(async |endpoint| self.post(endpoint, "watch", &body).await);
        Ok(Watch { response: response.await?, endpoint, unread: Vec::new() })
    }

    /// Whether other calls still go to the watch's endpoint. If not, nothing would show that it froze.
    pub fn vouches_for(&self, watch: &Watch) -> bool {
        self.current.load(Relaxed) == watch.endpoint
    }

    async fn call(&self, path: &str, body: &Value) -> Result<Value> {
        self.attempt(async |endpoint| read_json(self.post(endpoint, path, body).await?).await).await
    }

    async fn attempt<T>(&self, work: impl AsyncFnOnce(String) -> Result<T>) -> Result<T> {
        let current = self.current.load(Relaxed);
        let endpoint = &self.endpoints[current % self.endpoints.len()];
        let outcome = tokio::time::timeout(self.patience, work(endpoint.clone())).await;
        outcome.unwrap_or_else(|_| Err(anyhow!("it does not answer"))).map_err(|error| {
            let _ = self.current.compare_exchange(current, current + 1, Relaxed, Relaxed);
            anyhow!("etcd at {endpoint}: {}", error.root_cause())
        })
    }

    async fn post(&self, endpoint: String, path: &str, body: &Value) -> Result<Response> {
        let mut token = self.token.lock().clone();
        loop {
            let is_fresh = token.is_none();
            if let Some(login) = self.login.as_ref().filter(|_| is_fresh) {
                let response = self.send(&endpoint, "auth/authenticate", login, None).await?;
                token = read_json(response).await?["token"].as_str().map(str::to_owned);
                self.token.lock().clone_from(&token);
            }
            let response = self.send(&endpoint, path, body, token.take()).await?;
            // A token that has expired is refused before anything is done.
            if is_fresh || response.status() != StatusCode::UNAUTHORIZED {
                return Ok(response);
            }
        }
    }

    async fn send(
        &self,
        endpoint: &str,
        path: &str,
        body: &Value,
        token: Option<String>,
    ) -> Result<Response> {
        // With this header, a member that is cut off from the others ends its watches.
        let mut request = (self.http.post(format!("{endpoint}/v3/{path}")))
            .header("Grpc-Metadata-Hasleader", "true")
            .body(body.to_string());
        if let Some(token) = token {
            request = request.header(reqwest::header::AUTHORIZATION, token);
        }
        Ok(request.send().await?)
    }
}

pub struct Watch {
    response: Response,
    endpoint: usize,
    unread: Vec<u8>,
}

impl Watch {
    /// The next changes, in order. Those of one transaction come together.
    pub async fn next(&mut self) -> Result<Vec<Pair>> {
        let end = loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                break end;
            }
            let chunk = self.response.chunk().await?.context("etcd has ended the watch")?;
            self.unread.extend_from_slice(&chunk);
        };
        let message = serde_json::from_slice(self.unread.drain(..=end).as_slice())?;
        let result = streamed(&message)?;
        ensure!(result["canceled"] != true, "etcd has cancelled the watch");
        let read_event = |event: &Value| {
            let pair = read_pair(&event["kv"])?;
            Ok(Pair { value: pair.value.filter(|_| event["type"] != "DELETE"), ..pair })
        };
        items(&result["events"]).iter().map(read_event).collect()
    }
}

async fn read_json(response: Response) -> Result<Value> {
    let (status, bytes) = (response.status(), response.bytes().await?);
    match serde_json::from_slice::<Value>(&bytes) {
        Ok(reply) if status.is_success() => Ok(reply),
        Ok(reply) => bail!("{}", message_of(&reply)),
        Err(_) => bail!("it answers {status}: {}", printable(bytes.trim_ascii())),
    }
}

/// The result in one message of a streaming call.
fn streamed(message: &Value) -> Result<&Value> {
    message.get("result").with_context(|| format!("etcd says: {}", message_of(&message["error"])))
}

fn message_of(error: &Value) -> String {
    printable(error["message"].as_str().unwrap_or("its reply is not understood").as_bytes())
}

/// The keys with a prefix that ends in a slash.
fn range(prefix: &str) -> Value {
    let end = format!("{}0", prefix.trim_end_matches('/'));
    json!({"key": BASE64.encode(prefix), "range_end": BASE64.encode(end)})
}

fn read_pair(pair: &Value) -> Result<Pair> {
    let bytes = |field: &str| BASE64.decode(pair[field].as_str().unwrap_or_default());
    Ok(Pair {
        key: String::from_utf8_lossy(&bytes("key")?).into_owned(),
        value: Some(bytes("value")?),
        lease: number(&pair["lease"]),
        revision: number(&pair["mod_revision"]),
    })
}

/// The gateway sends numbers as strings, and leaves out zeros and empty lists.
fn number(field: &Value) -> u64 {
    field.as_str().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

fn items(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}
