//! Compose and Kubernetes accept their examples, and a server with an example's settings passes its
//! probes.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use thermocline_tests::identity::Identity;
use thermocline_tests::peers::{self, skip_unless};
use thermocline_tests::process::{Port, wait_for};
use thermocline_tests::{Program, Server};

use super::{CONFIG, items, json_of, output_of, spawn, text};
use crate::monitoring::ask;
use crate::support::expect;

/// Starts a server with an example's `args`, where the file at `path` has `content`. Checks that the
/// password is `secret`, and that the example asks for the HTTP port 9379, which the second result
/// stands in for.
fn start(args: &Value, (path, content): (&str, &str)) -> Result<(Server, Port)> {
    let (folder, http) = (TempDir::new()?, Port::reserve()?);
    let [file, included] = ["main.conf", "included.conf"].map(|name| folder.path().join(name));
    let args = Vec::from_iter(items(args).iter().map(text)).join(" ");
    let lines = args.replace("--", "\n").replace(path, &included.display().to_string());
    assert!(format!("{lines}{content}").contains("http-port 9379"));
    fs::write(&file, lines)?;
    fs::write(&included, content)?;
    let settings = [("http-port", &*http.number.to_string()), ("http-bind", "127.0.0.1")];
    let server = Server::start_with_file(Program::Thermocline, Some(file), &settings)?;
    let mut client = server.client()?;
    assert!(client.run("GET key")?.is_error());
    expect(&mut client, "AUTH secret", "+OK")?;
    Ok((server, http))
}

#[test]
fn compose_reads_its_example_and_the_health_check_passes() -> Result<()> {
    if skip_unless(peers::compose())? {
        return Ok(());
    }
    let mut compose = Command::new(peers::compose()?);
    compose.args(["-f", &format!("{CONFIG}/compose.yaml"), "config", "--format", "json"]);
    assert!(output_of(compose.env_remove("THERMOCLINE_PASSWORD")).is_err());
    let project = json_of(compose.env("THERMOCLINE_PASSWORD", "secret"))?;
    let service = &project["services"]["thermocline"];
    assert!(items(&service["ports"]).iter().all(|port| port["host_ip"] == "127.0.0.1"));
    let file =
        (text(&service["configs"][0]["target"]), text(&project["configs"]["settings"]["content"]));
    let (mut server, _http) = start(&service["command"], file)?;

    let port = server.port().to_string();
    let mut check = Command::new(peers::binary(Program::Thermocline)?);
    let words = &items(&service["healthcheck"]["test"])[2..];
    check.args(words.iter().map(|word| text(word).replace("6379", &port)));
    output_of(&mut check)?;
    server.stop()?;
    assert!(output_of(&mut check).is_err());
    Ok(())
}

#[test]
fn kubernetes_admits_its_example_as_restricted_and_the_probes_pass() -> Result<()> {
    let programs = [peers::etcd, peers::kube_apiserver, peers::kubectl];
    for program in programs {
        if skip_unless(program())? {
            return Ok(());
        }
    }
    let (folder, identity) = (TempDir::new()?, Identity::new()?);
    let ports = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
    let [store, peer, api] = ports.each_ref().map(|port| port.number);
    let command = |program, args: String| {
        let mut command = Command::new(program);
        command.args(args.split_whitespace()).current_dir(folder.path()).env_clear();
        command.env("HOME", folder.path());
        command
    };
    for name in ["ca.crt", "leaf.crt", "leaf.key"] {
        fs::copy(identity.path(name), folder.path().join(name))?;
    }
    fs::write(folder.path().join("tokens"), "token,admin,1,system:masters\n")?;
    let args = format!(
        "--listen-client-urls http://127.0.0.1:{store} --advertise-client-urls http://127.0.0.1:{store}
         --listen-peer-urls http://127.0.0.1:{peer} --heartbeat-interval 20 --election-timeout 200"
    );
    let _etcd = spawn(command(peers::etcd()?, args), &folder.path().join("etcd.log"))?;
    let args = format!(
        "--etcd-servers http://127.0.0.1:{store} --secure-port {api} --bind-address 127.0.0.1
         --advertise-address 127.0.0.1 --endpoint-reconciler-type none --token-auth-file tokens
         --tls-cert-file leaf.crt --tls-private-key-file leaf.key --service-account-issuer test
         --service-account-key-file leaf.crt --service-account-signing-key-file leaf.key"
    );
    let log = folder.path().join("api.log");
    let _api = spawn(command(peers::kube_apiserver()?, args), &log)?;
    let kubectl = |args: &str| {
        let server = format!("--server https://localhost:{api} --certificate-authority ca.crt");
        let args = format!("{server} --token token --warnings-as-errors {args}");
        anyhow::Ok(command(peers::kubectl()?, args))
    };
    wait_for("the API server", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        let label = "label namespace default pod-security.kubernetes.io/warn=restricted";
        Ok(output_of(&mut kubectl(label)?).ok())
    })
    .with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
    let mut create = kubectl("create --validate=strict --output name --filename")?;
    output_of(create.arg(format!("{CONFIG}/kubernetes.yaml")))?;

    let set = json_of(&mut kubectl("get statefulset thermocline --output json")?)?;
    let container = &set["spec"]["template"]["spec"]["containers"][0];
    let file = ("/run/secrets/thermocline/secrets.conf", "requirepass secret");
    let (server, http) = start(&container["args"], file)?;
    let probe = |name: &str| {
        let request = &container[name]["httpGet"];
        let port = items(&container["ports"]).iter().find(|it| it["name"] == request["port"]);
        assert_eq!(port.context("the probe has no port")?["containerPort"], 9379);
        anyhow::Ok(ask(&http, &format!("GET {}", text(&request["path"])))?.0)
    };
    assert_eq!((probe("readinessProbe")?, probe("livenessProbe")?), (200, 200));
    // A replica that waits for its first copy gets no clients, and is not restarted.
    let (mut client, nobody) = (server.client()?, Port::reserve()?);
    client.run_ok("AUTH secret")?;
    client.run_ok(&format!("REPLICAOF 127.0.0.1 {}", nobody.number))?;
    assert_eq!((probe("readinessProbe")?, probe("livenessProbe")?), (503, 200));
    Ok(())
}
