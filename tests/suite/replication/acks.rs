//! What depends on replicas' acknowledgements.

use anyhow::Result;
use thermocline_tests::Program;
use thermocline_tests::peers::skip_without;
use thermocline_tests::process::wait_for;

use super::Node;
use super::serving::FakeReplica;
use crate::support::expect;

#[test]
fn wait_counts_only_the_replicas_that_have_the_write() -> Result<()> {
    let (mut primary, mut replica) = Node::pair()?;
    let mut fake = FakeReplica::online(&primary)?;
    primary.expect("INCR n", "1")?;
    primary.expect("WAIT 1 0", "1")?;
    replica.expect("GET n", "\"1\"")?;
    primary.expect("WAIT 2 50", "1")?;
    let transaction = [&["MULTI"][..], &["WAIT", "2", "0"], &["EXEC"]];
    assert_eq!(primary.client.pipeline(transaction)?[2].to_string(), "[1]");

    let end = primary.info("master_repl_offset")?;
    primary.client.send(&["WAIT", "2", "0"]);
    primary.client.flush()?;
    fake.send(&["REPLCONF", "ACK", &end])?;
    assert_eq!(primary.client.read()?.to_string(), "2");
    Ok(())
}

#[test]
fn waitaof_counts_the_replicas_that_have_synced() -> Result<()> {
    let (mut primary, mut replica) = Node::pair()?;
    let mut fake = FakeReplica::online(&primary)?;
    replica.client.run_ok("CONFIG SET appendfsync everysec")?;
    primary.expect("INCR n", "1")?;
    let end = primary.info("master_repl_offset")?;
    fake.send(&["REPLCONF", "ACK", &end])?;
    primary.expect("WAITAOF 1 1 0", "[1, 1]")?;
    primary.expect("WAITAOF 1 2 50", "[1, 1]")?;
    fake.send(&["REPLCONF", "ACK", &end, "FACK", &end])?;
    primary.expect("WAITAOF 1 2 0", "[1, 2]")
}

#[test]
fn waits_work_with_redis_on_the_other_side() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let durable = [("appendonly", "yes"), ("appendfsync", "always")];
    let mut redis = Node::start(Program::Redis, &durable)?;
    let mut ours = Node::start(Program::Thermocline, &durable)?;
    for n in ["1", "2"] {
        let (primary, replica) =
            if n == "1" { (&mut redis, &mut ours) } else { (&mut ours, &mut redis) };
        primary.client.run_ok("REPLICAOF NO ONE")?;
        replica.follow(primary)?;
        primary.expect("INCR n", n)?;
        primary.expect("WAITAOF 1 1 0", "[1, 1]")?;
        replica.expect("GET n", &format!("\"{n}\""))?;
    }
    Ok(())
}

#[test]
fn writes_need_enough_replicas_that_are_heard_from() -> Result<()> {
    const REFUSAL: &str = "NOREPLICAS Not enough good replicas to write.";
    Node::on_both(|mut primary| {
        primary.client.run_ok("CONFIG SET min-replicas-to-write 1")?;
        primary.expect_error("SET a 1", REFUSAL)?;
        primary.expect_error(r#"EVAL "return redis.call('SET', 'a', 1)" 0"#, REFUSAL)?;
        primary.expect_error(r##"EVAL "#!lua\nreturn 1" 0"##, REFUSAL)?;
        primary.expect(r#"EVAL "return redis.call('EXISTS', 'a')" 0"#, "0")?;

        let mut fake = FakeReplica::online(&primary)?;
        primary.wait_for_info("min_slaves_good_slaves", "1")?;
        let mut queuer = primary.server.client()?;
        queuer.run_ok("MULTI")?;
        expect(&mut queuer, "SET a 1", "+QUEUED")?;
        primary.client.run_ok("CONFIG SET min-replicas-max-lag 1")?;
        let mut is_refused = || anyhow::Ok(primary.client.run("SET b 1")?.is_error());
        wait_for("writes to be refused", || Ok(is_refused()?.then_some(())))?;
        let abort = format!("-EXECABORT Transaction discarded because of: {REFUSAL}");
        expect(&mut queuer, "EXEC", &abort)?;
        wait_for("writes to be taken", || {
            fake.send(&["REPLCONF", "ACK", &queuer.info("replication", "master_repl_offset")?])?;
            Ok((!is_refused()?).then_some(()))
        })
    })
}

#[test]
fn a_replica_that_reports_but_is_stuck_does_not_count() -> Result<()> {
    let settings = [("min-replicas-to-write", "1"), ("min-replicas-max-lag", "1")];
    let mut primary = Node::start(Program::Thermocline, &settings)?;
    let mut fake = FakeReplica::online(&primary)?;
    for is_stuck in [false, true, false] {
        wait_for("writes to be taken or refused", || {
            let offset = if is_stuck { "0".into() } else { primary.info("master_repl_offset")? };
            fake.send(&["REPLCONF", "ACK", &offset])?;
            Ok((primary.client.run("INCR n")?.is_error() == is_stuck).then_some(()))
        })?;
    }
    Ok(())
}

/// Redis's `WAIT` overlooks that pop.
#[test]
fn wait_covers_a_pop_that_ended_a_block_and_no_write_of_others() -> Result<()> {
    let mut primary = Node::ours()?;
    let mut fake = FakeReplica::online(&primary)?;
    let mut popper = primary.server.client()?;
    popper.run_ok("SET a 1")?;
    fake.send(&["REPLCONF", "ACK", &primary.info("master_repl_offset")?])?;
    primary.client.run_ok("SET b 1")?;
    expect(&mut popper, "WAIT 1 0", "1")?;

    popper.send(&["BLPOP", "q", "0"]);
    popper.flush()?;
    primary.wait_for_info("blocked_clients", "1")?;
    fake.send(&["REPLCONF", "ACK", &primary.info("master_repl_offset")?])?;
    primary.expect("RPUSH q job", "1")?;
    popper.read()?;
    expect(&mut popper, "WAIT 1 50", "0")
}

#[test]
fn a_shutdown_waits_for_a_replica_to_catch_up() -> Result<()> {
    let mut primary = Node::start(Program::Thermocline, &[("shutdown-timeout", "600")])?;
    let mut fake = FakeReplica::online(&primary)?;
    primary.expect("INCR n", "1")?;
    let shut_down = |primary: &mut Node| {
        let waits = |log: String| log.matches("waiting for replicas").count();
        let (mut operator, before) = (primary.server.client()?, waits(primary.server.log()?));
        operator.send(&["SHUTDOWN"]);
        operator.flush()?;
        wait_for("the wait", || Ok((waits(primary.server.log()?) > before).then_some(())))
    };
    shut_down(&mut primary)?;
    primary.client.run_ok("SHUTDOWN ABORT")?;
    primary.expect("INCR n", "2")?;
    shut_down(&mut primary)?;
    let end = primary.info("master_repl_offset")?;
    fake.send(&["REPLCONF", "ACK", &end])?;
    assert!(primary.server.wait()?.success());
    Ok(())
}

/// A message waits out a write stall, since it is journaled for the replicas. A transaction that had
/// caused the stall itself used to start again for ever.
#[test]
fn a_transaction_may_publish_after_it_has_caused_a_write_stall() -> Result<()> {
    let mut primary = Node::start(Program::Thermocline, &[("max-dirty-size", "32kb")])?;
    let mut replica = Node::ours()?;
    replica.follow(&mut primary)?;
    let script = "for i = 1, 500 do redis.call('SET', i, string.rep('x', 1000)) end \
        return redis.call('PUBLISH', 'news', 'done')";
    assert_eq!(primary.client.call(&["EVAL", script, "0"])?.integer()?, 0);

    primary.client.run_ok("MULTI")?;
    primary.client.call(&["SET", "large", &"x".repeat(500_000)])?;
    primary.client.run("PUBLISH news done")?;
    assert_eq!(primary.client.run("EXEC")?.items()?.len(), 2);
    replica.catch_up(&mut primary)?;
    replica.expect("DBSIZE", "501")
}
