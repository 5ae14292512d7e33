//! A real Prometheus scrapes a primary and a replica, and runs the dashboard's queries and the alerts.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use thermocline_tests::Program::Thermocline;
use thermocline_tests::peers::{self, skip_unless};
use thermocline_tests::process::{Port, wait_for};

use super::{CONFIG, items, spawn, text};
use crate::monitoring::ask;
use crate::replication::Node;

fn get(prometheus: &Port, path: &str) -> Result<Value> {
    let (status, body) = ask(prometheus, &format!("GET /api/v1/{path}"))?;
    ensure!(status == 200, "{path}: {body}");
    Ok(serde_json::from_str::<Value>(&body)?["data"].take())
}

/// Whether a query gives a number.
fn has_result(prometheus: &Port, query: &str) -> Result<bool> {
    let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let data = get(prometheus, &format!("query?query={encoded}")).context(query.to_owned())?;
    Ok(items(&data["result"]).iter().any(|series| series["value"][1] != "NaN"))
}

#[test]
fn the_dashboard_has_data_and_the_alerts_follow_the_servers() -> Result<()> {
    if skip_unless(peers::prometheus())? {
        return Ok(());
    }
    let (folder, port) = (TempDir::new()?, Port::reserve()?);
    let http = [Port::reserve()?, Port::reserve()?];
    let [primary, replica] = http.each_ref().map(|it| {
        Node::start(Thermocline, &[("http-port", &it.number.to_string()), ("archive", "archive")])
    });
    let (mut primary, mut replica) = (primary?, replica?);
    let targets = http.each_ref().map(|it| format!("127.0.0.1:{}", it.number));
    let settings = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "200ms"},
        "rule_files": [format!("{CONFIG}/prometheus-alerts.yaml")],
        "scrape_configs": [{"job_name": "thermocline", "static_configs": [{"targets": targets}]}],
    });
    fs::write(folder.path().join("prometheus.yml"), settings.to_string())?;
    let mut command = Command::new(peers::prometheus()?);
    command.arg(format!("--web.listen-address=127.0.0.1:{}", port.number));
    command.current_dir(folder.path());
    let log = folder.path().join("log");
    let _prometheus = spawn(command, &log)?;
    primary.client.run_ok("SET key value")?;
    replica.follow(&mut primary)?;
    wait_for("Prometheus", || Ok(get(&port, "rules").ok()))
        .with_context(|| fs::read_to_string(&log).unwrap_or_default())?;

    let dashboard: Value =
        serde_json::from_slice(&fs::read(format!("{CONFIG}/grafana-dashboard.json"))?)?;
    let queries = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    for query in queries.map(|target| text(&target["expr"])) {
        let query = query.replace("$instance", &targets[1]).replace("$__rate_interval", "1m");
        wait_for(&query, || {
            replica.client.run("GET key")?;
            Ok(has_result(&port, &query)?.then_some(()))
        })?;
    }

    let active = || {
        let data = get(&port, "rules")?;
        let mut names = BTreeSet::new();
        for rule in items(&data["groups"][0]["rules"]) {
            ensure!(rule["health"] != "err", "{rule}");
            names.extend((rule["state"] != "inactive").then(|| text(&rule["name"]).to_owned()));
        }
        anyhow::Ok(names)
    };
    // A rule with a misspelt metric would be healthy, and never fire.
    let rules = fs::read_to_string(format!("{CONFIG}/prometheus-alerts.yaml"))?;
    let words = rules.split(|char: char| char != '_' && !char.is_alphanumeric());
    let metrics = BTreeSet::from_iter(words.filter(|word| word.starts_with("thermocline_")));
    // The scrapes of a busy machine may time out, and so raise ThermoclineDown for a moment.
    wait_for("no alert", || Ok(active()?.is_empty().then_some(())))?;
    primary.server.kill()?;
    let expected = BTreeSet::from(["ThermoclineDown", "ThermoclineLinkDown"].map(String::from));
    wait_for("two alerts", || Ok((active()? == expected).then_some(())))?;
    for metric in metrics {
        wait_for(metric, || Ok(has_result(&port, metric)?.then_some(())))?;
    }
    Ok(())
}
