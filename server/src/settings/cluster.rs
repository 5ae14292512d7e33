//! The settings of a cluster's node, and of the links that a server opens to others.

use std::time::Duration;

use super::format::{Format, TEXT};
use super::{Settings, host_name};

impl Settings {
    /// As `HELLO` and `INFO` name it.
    pub fn mode(&self) -> &'static str {
        if self.cluster_enabled { "cluster" } else { "standalone" }
    }

    pub fn node_timeout(&self) -> Duration {
        Duration::from_millis(self.cluster_node_timeout)
    }

    pub fn links_use_tls(&self) -> bool {
        self.tls_replication || (self.cluster_enabled && self.tls_cluster)
    }

    /// The `AUTH` that a link begins with. Nodes of a cluster try their own password, for want of another.
    pub fn login(&self) -> Option<Vec<&str>> {
        let uses_own = self.cluster_enabled && self.masterauth.is_empty();
        let password = if uses_own { &self.requirepass } else { &self.masterauth };
        let words = ["AUTH", &self.masteruser, password].into_iter().filter(|it| !it.is_empty());
        (!password.is_empty()).then(|| words.collect())
    }

    /// The settings for links to a Redis Cluster that is being copied.
    pub fn for_cluster_source(&self) -> Self {
        Self {
            cluster_enabled: false,
            masteruser: self.cluster_source_user.clone(),
            masterauth: self.cluster_source_password.clone(),
            tls_replication: self.cluster_source_tls,
            ..self.clone()
        }
    }
}

/// etcd's URLs, separated by commas or blanks. One without a scheme is plain HTTP.
pub(super) struct EtcdUrls;

impl Format<Vec<String>> for EtcdUrls {
    const IS_LIST: bool = true;

    fn parse(&self, text: &[u8]) -> Result<Vec<String>, String> {
        let read = |word: &str| {
            let scheme = if word.contains("://") { "" } else { "http://" };
            let url = reqwest::Url::parse(&format!("{scheme}{word}")).ok()?;
            let origin = url.origin().ascii_serialization();
            let is_plain = url.as_str().strip_suffix('/') == Some(&origin);
            (is_plain && matches!(url.scheme(), "http" | "https")).then_some(origin)
        };
        let text = TEXT.parse(text)?;
        let words = text.split([',', ' ', '\t']).filter(|word| !word.is_empty());
        words.map(read).collect::<Option<_>>().ok_or_else(|| {
            "argument must be URLs such as http://10.0.0.1:2379, without a user or a path"
                .to_owned()
        })
    }

    fn print(&self, urls: &Vec<String>) -> String {
        urls.join(",")
    }
}

/// A word that can go into a reply or one of etcd's keys as it is.
pub(super) struct PlainName {
    pub may_be_empty: bool,
}

impl Format<String> for PlainName {
    fn parse(&self, text: &[u8]) -> Result<String, String> {
        let name = host_name(text).or((self.may_be_empty && text.is_empty()).then_some(""));
        name.map(str::to_owned)
            .ok_or_else(|| "argument must be letters, digits and .-_:".to_owned())
    }

    fn print(&self, name: &String) -> String {
        name.clone()
    }
}
