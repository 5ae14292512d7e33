//! Compares categories, the access that each key needs, and the language of rules.

use std::collections::BTreeSet;

use anyhow::Result;
use fastrand::Rng;
use thermocline_tests::client::split;
use thermocline_tests::peers::skip_without;
use thermocline_tests::{Client, Program, Reply, Server};

use super::generators::Source;
use crate::support::seed;

/// Requests that no generator makes. `K` is a key.
const SAMPLES: &str = "
    BLPOP K K 0, BRPOP K K 0, BLMPOP 0 2 K K LEFT, BLMOVE K K LEFT LEFT 0, BRPOPLPUSH K K 0,
    BZPOPMIN K K 0, BZPOPMAX K K 0, BZMPOP 0 2 K K MIN, WATCH K K, MEMORY USAGE K,
    OBJECT ENCODING K, OBJECT REFCOUNT K, OBJECT FREQ K, OBJECT IDLETIME K,
    EVAL s 2 K K a, EVALSHA s 2 K K a, FCALL f 2 K K a,
    EVAL_RO s 2 K K a, EVALSHA_RO s 2 K K a, FCALL_RO f 2 K K a,
    MIGRATE 127.0.0.1 1 K 0 5, MIGRATE 127.0.0.1 1 K 0 5 COPY AUTH keys,
    MIGRATE 127.0.0.1 1 '' 0 5 AUTH2 u keys KEYS K K,
    PUBLISH K m, SPUBLISH K m, SUBSCRIBE K K, SSUBSCRIBE K K, PSUBSCRIBE K K, SUNSUBSCRIBE K
";

/// The user may read `r…`, write `w…`, do both with `b…` and neither with `n…`.
const USER: &str = "ACL SETUSER u +@all %R~r* %W~w* ~b* &b* &r1";

struct Both {
    ours: Client,
    redis: Client,
    _servers: [Server; 2],
}

impl Both {
    fn start() -> Result<Option<Self>> {
        if skip_without(Program::Redis)? {
            return Ok(None);
        }
        let servers =
            [Server::start(Program::Thermocline, &[])?, Server::start(Program::Redis, &[])?];
        Ok(Some(Self {
            ours: servers[0].client()?,
            redis: servers[1].client()?,
            _servers: servers,
        }))
    }

    fn agree(&mut self, args: &[impl AsRef<[u8]>]) -> Result<Reply> {
        let (ours, redis) = (self.ours.call(args)?, self.redis.call(args)?);
        let line: Vec<_> = args.iter().map(|arg| String::from_utf8_lossy(arg.as_ref())).collect();
        assert_eq!(ours.to_string(), redis.to_string(), "{line:?}");
        Ok(ours)
    }
}

fn names(client: &mut Client, line: &str) -> Result<BTreeSet<String>> {
    client.run(line)?.items()?.iter().map(|name| Ok(name.text()?.to_owned())).collect()
}

fn commands(client: &mut Client) -> Result<BTreeSet<String>> {
    Ok(&names(client, "ACL CAT fast")? | &names(client, "ACL CAT slow")?)
}

#[test]
fn categories_are_those_of_redis() -> Result<()> {
    let Some(Both { ours, redis, .. }) = &mut Both::start()? else { return Ok(()) };
    let shared = &commands(ours)? & &commands(redis)?;
    assert!(shared.len() > 200);
    let mut categories = names(redis, "ACL CAT")?;
    categories.remove("array");
    let mut with_modules = categories.clone();
    with_modules.extend(["bloom", "json"].map(String::from));
    assert_eq!(names(ours, "ACL CAT")?, with_modules);
    let mut wrong = Vec::new();
    for category in categories {
        let line = format!("ACL CAT {category}");
        let differing = &(&names(ours, &line)? ^ &names(redis, &line)?) & &shared;
        wrong.extend(differing.iter().map(|name| format!("{name} @{category}")));
    }
    assert!(wrong.is_empty(), "{wrong:?}");
    Ok(())
}

#[test]
fn a_rule_may_name_any_command_or_category_of_redis() -> Result<()> {
    let Some(Both { ours, redis, .. }) = &mut Both::start()? else { return Ok(()) };
    let categories = names(redis, "ACL CAT")?.into_iter().map(|name| format!("@{name}"));
    for name in commands(redis)?.into_iter().chain(categories) {
        ours.run_ok(&format!("ACL SETUSER u +{name} -{name}"))?;
    }
    Ok(())
}

#[test]
fn keys_need_the_access_that_redis_asks_for() -> Result<()> {
    let Some(mut both) = Both::start()? else { return Ok(()) };
    both.agree(&split(USER)?)?;
    let mut rng = Rng::with_seed(seed()?);
    let mut source = Source::new(rng.u64(..), "", &[])?;
    let mut requests: Vec<_> =
        (0..20_000).map(|_| source.next()).map(|it| (it.args, it.keys)).collect();
    for sample in SAMPLES.split(',') {
        let args = split(sample)?;
        let keys: Vec<_> = (0..args.len()).filter(|index| args[*index] == b"K").collect();
        requests.extend(vec![(args, keys); 40]);
    }

    let mut compared = BTreeSet::new();
    for (mut args, keys) in requests {
        // A request may have been cut short on purpose.
        let len = args.len();
        for (place, index) in keys.iter().enumerate().filter(|(_, index)| **index < len) {
            args[*index] = format!("{}{place}", ["r", "w", "b", "b", "n"][rng.usize(..5)]).into();
        }
        let word =
            |index: usize| args.get(index).map(|it| String::from_utf8_lossy(it).to_lowercase());
        let stores =
            (0..args.len()).filter(|at| word(*at).is_some_and(|it| it.starts_with("store")));
        // Of several targets, we check the one that is written.
        let is_ambiguous =
            word(0).is_some_and(|it| it.starts_with("georadius")) && stores.count() > 1;
        let ask_for_keys = [split("COMMAND GETKEYS")?, args.clone()].concat();
        let keys_found = both.redis.call(&ask_for_keys)?;
        if !keys_found.is_error() && both.ours.call(&ask_for_keys)?.is_error() {
            // Redis finds keys after a count such as " 1", though the command refuses that.
            assert!(both.ours.call(&args)?.is_error(), "{:?} has unchecked keys", word(0));
            continue;
        }
        let is_about_channels =
            word(0).is_some_and(|it| it.contains("publish") || it.contains("subscribe"));
        if (!keys_found.is_error() || is_about_channels) && !is_ambiguous {
            both.agree(&[split("ACL DRYRUN u")?, args.clone()].concat())?;
            compared.extend(word(0));
            compared.extend(word(0).zip(word(1)).map(|(name, sub)| format!("{name}|{sub}")));
        }
    }

    let mut untested = Vec::new();
    for name in &commands(&mut both.ours)? - &compared {
        let info = both.redis.call(&["COMMAND", "INFO", &name])?;
        let key_specs = info.items()?[0].items().ok().map(|fields| &fields[8]);
        if key_specs.is_some_and(|specs| specs.items().is_ok_and(|specs| !specs.is_empty())) {
            untested.push(name);
        }
    }
    assert!(untested.is_empty(), "add {untested:?} to SAMPLES in {}", file!());
    Ok(())
}

const RULES: &str = "
    on off ON nopass resetpass reset clearselectors skip-sanitize-payload sanitize-payload >a >b
    allkeys resetkeys resetkeys ~* ~a* ~b? %R~a* %W~a* %wr~c %R~* %W~b* %R % %RR~a ~
    allchannels resetchannels resetchannels &* &a* &b &
    allcommands nocommands +@all -@all +@READ -@read +@write -@fast +@slow -@dangerous +@pubsub
    +@connection -@connection +get -GET +set -set +copy +publish +psubscribe +config -config
    +config|get -config|set +Object|Freq -object +select|0 +select|1 -select +select -select|0
    +bgsave -cluster|meet +nope -@nope +config|nope +config|get|x +get| + junk
";

const PROBES: &str = "
    GET a1, GET b1, SET a1 v, SET a1 v GET, SET b1 v, STRLEN b1, STRLEN z, COPY a1 b1, COPY c a1,
    COPY b1 z, PUBLISH a1 m, PUBLISH z m, PSUBSCRIBE a*, PSUBSCRIBE b a1*, SELECT 0, SELECT 1,
    CONFIG GET x, CONFIG SET x y, OBJECT FREQ c, OBJECT HELP, AUTH x, PING, KEYS *, GET, NOPE
";

#[test]
fn random_rules_mean_the_same() -> Result<()> {
    let Some(mut both) = Both::start()? else { return Ok(()) };
    let (mut rng, mut allowed) = (Rng::with_seed(seed()?), 0);
    let rules: Vec<_> = RULES.split_whitespace().collect();
    let probes: Vec<_> = PROBES.split(',').collect();
    for round in 0..2500 {
        if round % 100 == 0 {
            for client in [&mut both.ours, &mut both.redis] {
                client.call(&["HELLO", ["2", "3"][round / 100 % 2]])?;
            }
            let default = ["allchannels", "resetchannels"][rng.usize(..2)];
            both.agree(&["CONFIG", "SET", "acl-pubsub-default", default])?;
        }
        let mut words: Vec<_> =
            (0..rng.usize(1..4)).map(|_| rules[rng.usize(..rules.len())].to_owned()).collect();
        if rng.u8(..6) == 0 && !words.iter().any(|word| word.starts_with('>')) {
            let selector = format!("({})", words.join(" "));
            words = if rng.bool() {
                vec![selector]
            } else {
                selector.split(' ').map(String::from).collect()
            };
        }
        both.agree(&[["ACL", "SETUSER", "u"].map(String::from).to_vec(), words].concat())?;
        both.agree(&["ACL", "GETUSER", "u"])?;
        both.agree(&["ACL", "LIST"])?;
        for _ in 0..4 {
            let probe = probes[rng.usize(..probes.len())];
            allowed +=
                usize::from(both.agree(&split(&format!("ACL DRYRUN u {probe}"))?)? == Reply::ok());
        }
    }
    assert!((1000..9000).contains(&allowed), "{allowed} probes were allowed");
    Ok(())
}
