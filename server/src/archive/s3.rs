//! The client for S3, and its errors without what may be secret.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig, StaticCredentialProvider};
use reqwest::Url;

use crate::io::tls;
use crate::settings::Settings;

/// Makes a client, without any request yet. The settings override the `AWS_` variables.
pub fn open(bucket: &str, prefix: &str, settings: &Settings) -> Result<Arc<dyn ObjectStore>> {
    // This fails only if it has been done before.
    let _ = tls::provider("")?.install_default();
    let environment = AmazonS3Builder::from_env();
    let value = |name: &str, setting: &str, keys: &[Key]| {
        let inherited = || keys.iter().find_map(|key| environment.get_config_value(key));
        let value = Some(setting.to_owned()).filter(|it| !it.is_empty()).or_else(inherited);
        // A value that came from a file often ends in a newline.
        let value = value.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        let is_plain = value.iter().flat_map(|it| it.chars()).all(|it| it.is_ascii_graphic());
        ensure!(is_plain, "S3's {name} has a blank, or a character that is not ASCII");
        Ok(value)
    };
    // Whoever calls tries again, and meanwhile shows the error.
    let retry =
        RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(5), ..Default::default() };
    let mut builder = environment.clone().with_bucket_name(bucket).with_retry(retry);

    if let Some(region) = value("region", &settings.archive_s3_region, &[Key::Region])? {
        let is_plain = region.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        ensure!(is_plain, "S3's region must be like eu-west-1");
        builder = builder.with_region(region);
    }

    let (access_key, secret_key) =
        (&settings.archive_s3_access_key, &settings.archive_s3_secret_key);
    let key_id = value("access key", access_key, &[Key::AccessKeyId])?;
    let secret_key = value("secret key", secret_key, &[Key::SecretAccessKey])?;
    let has_keys = key_id.is_some();
    ensure!(has_keys == secret_key.is_some(), "S3 needs both an access key and a secret key");
    // A role's credentials come from a metadata address, and then go to whatever the endpoint is.
    ensure!(
        has_keys || settings.archive_s3_machine_role,
        "S3 needs archive-s3-access-key and archive-s3-secret-key, their AWS_ variables, \
        or archive-s3-machine-role yes"
    );
    if let Some((key_id, secret_key)) = key_id.zip(secret_key) {
        let token = value("session token", "", &[Key::Token])?.filter(|_| access_key.is_empty());
        let credential = AwsCredential { key_id, secret_key, token };
        builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
    }

    let keys = [Key::S3Endpoint, Key::Endpoint];
    if let Some(endpoint) = value("endpoint", &settings.archive_s3_endpoint, &keys)? {
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && !endpoint.contains(['@', '?', '#'])
                && url.as_str().parse::<hyper::Uri>().is_ok()
        };
        let url = Url::parse(&endpoint).ok().filter(is_plain);
        let url = url.ok_or_else(|| anyhow!("S3's endpoint must be like https://HOST[:PORT]"))?;
        let is_http = url.scheme() == "http";
        // A machine that needs no certificates may well have none.
        let needs_no_certificates = (is_http && has_keys).to_string();
        builder = builder
            .with_config(Key::S3Endpoint, url)
            .with_allow_http(is_http)
            .with_config(Key::Client(ClientConfigKey::NoSystemCertificates), needs_no_certificates);
    }
    let store = builder.build().map_err(explain)?;
    Ok(Arc::new(PrefixStore::new(store, Path::parse(prefix)?)))
}

/// The error with its root cause. Of a response's body it keeps only the error's code, since S3 may
/// quote the request there, with its key and its token.
pub fn explain(error: object_store::Error) -> anyhow::Error {
    let text = error.to_string();
    if let Some(text) = without_body(&text) {
        return anyhow!(text);
    }
    match anyhow::Error::new(error).root_cause().to_string() {
        cause if text.contains(&cause) => anyhow!(text),
        cause => anyhow!("{text}: {cause}"),
    }
}

fn without_body(text: &str) -> Option<String> {
    let marks = ["status code: ", "error response"];
    let mark_end = marks.iter().filter_map(|mark| Some(text.find(mark)? + mark.len())).min()?;
    let (start, body) = text.split_at(mark_end + text[mark_end..].find(':')?);
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    Some(match code {
        Some((code, _)) if code.chars().all(char::is_alphanumeric) => format!("{start}: {code}"),
        _ => start.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_role_is_used_only_if_it_is_asked_for() {
        // Opening makes no request.
        let mut settings = Settings::default();
        settings.archive_s3_endpoint = "http://127.0.0.1:1".into();
        let has_keys = std::env::var_os("AWS_ACCESS_KEY_ID").is_some();
        let refusal = open("bucket", "", &settings).err().map(|it| it.to_string());
        assert!(has_keys || refusal.is_some_and(|it| it.contains("archive-s3-machine-role")));
    }

    #[test]
    fn only_the_code_is_kept_of_a_body() {
        let start = "Error performing PUT - Server returned non-2xx status code: 403 Forbidden";
        let body = "<Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:hush";
        let kept = without_body(&format!("{start}: {body}"));
        assert_eq!(kept, Some(format!("{start}: SignatureDoesNotMatch")));
        assert_eq!(without_body(&format!("{start}: token:hush")).as_deref(), Some(start));
        assert_eq!(without_body("connection refused"), None);
    }
}
