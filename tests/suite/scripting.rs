//! Scripts, where a transcript cannot show it: limits, `BUSY`, retries and persistence.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use thermocline_tests::peers::skip_without;
use thermocline_tests::server::Settings;
use thermocline_tests::{Client, Program, Reply, Server};

use crate::support::{expect, fill, on_both};

const BUSY: &str =
    "-BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.";
const IMPATIENT: Settings = &[("busy-reply-threshold", "20"), ("io-threads", "1")];
const SMALL: Settings = &[("lua-memory-limit", "4mb")];

fn start(settings: Settings) -> Result<(Server, Client)> {
    let server = Server::start(Program::Thermocline, settings)?;
    let client = server.client()?;
    Ok((server, client))
}

fn eval(client: &mut Client, source: &str) -> Result<String> {
    Ok(client.call(&["EVAL", source, "0"])?.to_string())
}

fn library(name: &str, result: &str) -> String {
    format!("#!lua name={name}\nredis.register_function('{name}', function() {result} end)")
}

fn wait_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_done()? {
        ensure!(started.elapsed() < Duration::from_secs(20), "waited in vain");
        sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Sends `request` on a new connection, and returns that once `other` is told `BUSY`.
fn make_busy(server: &Server, other: &mut Client, request: &[&str]) -> Result<Client> {
    let mut runner = server.client()?;
    runner.send(request);
    runner.flush()?;
    wait_until(|| Ok(other.run("PING")?.to_string().starts_with("-BUSY")))?;
    Ok(runner)
}

#[test]
fn a_busy_server_serves_only_what_can_end_the_script() -> Result<()> {
    on_both(|server| {
        let other = &mut server.client()?;
        other.run_ok("CONFIG SET lua-time-limit 20")?;
        let mut runner = make_busy(server, other, &["EVAL", "while true do end", "0"])?;
        for refused in ["GET k", "FUNCTION KILL", "FUNCTION STATS", "SHUTDOWN"] {
            expect(other, refused, BUSY)?;
        }
        other.run_ok("MULTI")?;
        expect(other, "SET k v", BUSY)?;
        let aborted = format!("-EXECABORT Transaction discarded because of: {}", &BUSY[1..]);
        expect(other, "EXEC", &aborted)?;
        let killer = &mut server.client()?;
        ensure!(!killer.run("HELLO 3")?.is_error());
        killer.run_ok("SCRIPT KILL")?;
        let killed = "-ERR Script killed by user with SCRIPT KILL... script: \
            694a5fe1ddb97a4c6a1bf299d9537c7d3d0f84e7, on @user_script:1.";
        assert_eq!(runner.read()?.to_string(), killed);
        expect(other, "EXISTS k", "0")
    })
}

#[test]
fn no_script_outlasts_a_kill_and_its_writes_are_taken_back() -> Result<()> {
    const RUNAWAYS: &[&str] = &[
        "while true do pcall(spin) end",
        "while true do xpcall(spin, spin) end",
        "while true do xpcall(error, spin) end",
        "while true do coroutine.resume(coroutine.create(spin)) end",
        "while true do pcall(coroutine.wrap(spin)) end",
        "while true do load(spin) end",
        "table.sort({1, 2}, spin)",
        "local function fork(n) if n > 0 then coroutine.wrap(fork)(n - 1) \
            coroutine.wrap(fork)(n - 1) end end fork(60)",
        "string.find(('a'):rep(60), ('a*'):rep(30) .. 'b')",
        "table.insert({}, -2^31, 1)",
        "local keys = '' for power = 0, 29 do keys = keys .. '[2^' .. power .. '] = 1, ' end \
            table.remove(loadstring('return {' .. keys .. '}')(), 1)",
    ];
    let (server, mut other) = start(IMPATIENT)?;
    for runaway in RUNAWAYS {
        let source = format!(
            "local function spin() while true do end end redis.call('SET', 'k', 1) {runaway}"
        );
        let mut runner = make_busy(&server, &mut other, &["EVAL", &source, "0"])?;
        other.run_ok("SCRIPT KILL")?;
        expect(&mut other, "EXISTS k", "0")?;
        let reply = runner.read()?.to_string();
        assert!(reply.starts_with("-ERR Script killed by user"), "{runaway}: {reply}");
    }
    Ok(())
}

#[test]
fn blocked_clients_do_not_keep_a_kill_from_arriving() -> Result<()> {
    for threads in ["1", "3"] {
        let server = Server::start(Program::Thermocline, &[IMPATIENT[0], ("io-threads", threads)])?;
        let mut other = server.client()?;
        other.call(&["FUNCTION", "LOAD", &library("spin", "while true do end")])?;
        let mut waiters = (0..80).map(|_| server.client()).collect::<Result<Vec<_>>>()?;
        for waiter in &mut waiters {
            waiter.send(&["BLPOP", "queue", "0.3"]);
            waiter.flush()?;
        }
        let mut runner = make_busy(&server, &mut other, &["FCALL", "spin", "0"])?;
        waiters.truncate(40);
        sleep(Duration::from_millis(400));
        assert!(other.run("FUNCTION STATS")?.to_string().contains(r#"["fcall", "spin", "0"]"#));
        other.run_ok("FUNCTION KILL")?;
        ensure!(runner.read()?.is_error());
        for waiter in &mut waiters {
            // One that was read only after the function began is refused.
            let reply = waiter.read()?;
            ensure!(reply.is_null() || reply.to_string().starts_with("-BUSY"), "{reply}");
        }
    }
    Ok(())
}

#[test]
fn shutting_down_takes_back_the_whole_transaction_around_a_runaway() -> Result<()> {
    for threshold in ["20", "0"] {
        let mut server = Server::start(Program::Thermocline, &[("lua-time-limit", threshold)])?;
        let (mut runner, mut other) = (server.client()?, server.client()?);
        runner.run_ok("SET before 1")?;
        runner.run_ok("MULTI")?;
        runner.run("SET queued 1")?;
        let source = "redis.call('SET', 'scripted', 1) redis.log(3, 'spinning') while true do end";
        runner.call(&["EVAL", source, "0"])?;
        runner.send(&["EXEC"]);
        runner.flush()?;
        wait_until(|| Ok(server.log()?.contains("script: spinning")))?;
        if threshold == "0" {
            server.stop()?;
        } else {
            other.send(&["SHUTDOWN", "NOSAVE"]);
            other.flush()?;
            ensure!(server.wait()?.success());
        }
        ensure!(runner.is_closed()?);
        server.start_again()?;
        expect(&mut server.client()?, "KEYS *", r#"["before"]"#)?;
    }
    Ok(())
}

#[test]
fn memory_is_limited_however_it_is_asked_for() -> Result<()> {
    const GREEDY: &[&str] = &[
        "local t = {} for i = 1, 1e9 do t[i] = {} end",
        "local s = 'x' while true do s = s .. s end",
        "return ('x'):rep(2^31 - 1)",
        "return struct.pack('c0c0c0c0', big, big, big, big)",
        "return cjson.encode(tree)",
        "return cmsgpack.pack(tree)",
        "return tree",
        "return big:gsub('x', big)",
        "return redis.call('RPUSH', 'list', big, big, big, big)",
        "return redis.call('GET', 'huge')",
    ];
    let (_server, mut client) = start(SMALL)?;
    client.run("SETRANGE huge 5000000 x")?;
    for greedy in GREEDY {
        let setup = "local big = ('x'):rep(1e6) local tree = {big} for i = 1, 14 do tree = {tree, tree, tree} end";
        let reply = eval(&mut client, &format!("{setup} {greedy}"))?;
        assert!(
            reply.starts_with("-ERR") && reply.contains("lua-memory-limit"),
            "{greedy}: {reply}"
        );
    }
    // Garbage does not count, even after a script has stopped the collector.
    eval(&mut client, "collectgarbage('stop') collectgarbage('setpause', 1e6)")?;
    let churn = "local big = ('x'):rep(3e5) for i = 1, 200 do local copy = big .. i end \
        return collectgarbage('setpause', 200)";
    assert_eq!(eval(&mut client, churn)?, "200");
    Ok(())
}

/// When coroutines nest too deeply, stock Lua makes the error's message on one that has no error
/// handler. With no memory left for that message, it called `exit`.
#[test]
fn an_error_in_a_coroutine_at_the_memory_limit_does_not_end_the_process() -> Result<()> {
    let fill_memory = "local hoard, count = {}, 0 for i = 1, 200 do hoard[i] = false end \
        local function take(size) hoard[count + 1] = ('x'):rep(size) .. count count = count + 1 end \
        local function link() while true do local last = hoard[200] \
            hoard[200] = function() return last end end end \
        local function number() hoard[count + 1] = count .. '' count = count + 1 end \
        local function fill() \
            for power = 20, 10, -1 do while pcall(take, 2^power) do end end \
            pcall(link) while count < 199 and pcall(number) do end end";
    let nest = "local function nest(depth) coroutine.yield() \
            if chain[depth + 1] then coroutine.resume(chain[depth + 1]) end end \
        for depth = 1, 250 do \
            chain[depth] = coroutine.create(nest) coroutine.resume(chain[depth], depth) end \
        fill() coroutine.resume(chain[1])";
    let (_server, mut client) = start(SMALL)?;
    let reply = eval(&mut client, &format!("local chain = {{}} {fill_memory} {nest} return 1"))?;
    assert!(reply == "1" || reply.contains("lua-memory-limit"), "{reply}");
    assert_eq!(eval(&mut client, "return 2")?, "2");
    Ok(())
}

/// Stock Lua grows a table's array part and then allocates its hash part. If only the second step
/// failed, the integer keys that were to move between them read as nil from then on.
#[test]
fn a_table_keeps_its_keys_when_it_cannot_grow() -> Result<()> {
    // The hash part is full, so adding key 1 resizes the table, which moves all the integer keys to
    // an array part of 32 KB. The new hash part takes 160 KB.
    let source = "#!lua name=kept\nlocal kept \
        redis.register_function('build', function() \
            kept = {} for i = 1, 2049 do kept['k' .. i] = true end \
            for i = 2048, 2, -1 do kept[i] = true end collectgarbage() end) \
        redis.register_function('assign', function() kept[1] = true return 1 end) \
        redis.register_function('insert', function() table.insert(kept, true) return 1 end) \
        redis.register_function('count', function() local count = 0 \
            for i = 2, 2048 do if kept[i] then count = count + 1 end end return count end)";
    let (_server, mut client) = start(&[])?;
    ensure!(!client.call(&["FUNCTION", "LOAD", source])?.is_error());
    for function in ["assign", "insert"] {
        for spare in [16_000, 100_000, 400_000] {
            client.run("FCALL build 0")?;
            let mut limit = spare;
            for heap in ["used_memory_vm_eval", "used_memory_vm_functions"] {
                limit += client.info("memory", heap)?.parse::<usize>()?;
            }
            client.run_ok(&format!("CONFIG SET lua-memory-limit {limit}"))?;
            let reply = client.run(&format!("FCALL {function} 0"))?;
            client.run_ok("CONFIG SET lua-memory-limit 0")?;
            expect(&mut client, "FCALL count 0", "2047")?;
            assert_eq!(reply.is_error(), spare < 32_000, "{function} with {spare} bytes: {reply}");
        }
    }
    Ok(())
}

#[test]
fn an_error_in_a_callback_names_the_callbacks_line() -> Result<()> {
    on_both(|server| {
        let client = &mut server.client()?;
        let callback = "local function fail()\nerror('no')\nend\n";
        for (rest, line) in [
            ("string.gsub('a', 'a', fail)", 2),
            ("string.gsub('a', 'a', setmetatable({}, {__index = fail}))", 2),
            ("string.gsub('a', 'a', function() string.gsub('a', 'a', fail) end)", 2),
            ("pcall(string.gsub, 'a', 'a', fail) error('later')", 4),
            ("coroutine.wrap(function() string.gsub('a', 'a', fail) end)()", 4),
        ] {
            let reply = eval(client, &format!("{callback}{rest}"))?;
            ensure!(reply.ends_with(&format!("on @user_script:{line}.")), "{rest}: {reply}");
        }
        Ok(())
    })
}

/// The wrapper around Lua panics if a native function misuses the stack, so none may do that.
#[test]
fn every_function_survives_arguments_of_every_type() -> Result<()> {
    let source = "local function values() \
            return {nil, 1, 'a', '(.)', {1, x = 'y'}, function() end, true, os, cjson.null} end \
        local functions = {} \
        for _, global in pairs(_G) do \
            local module = type(global) == 'table' and global or {global} \
            for _, field in pairs(module) do \
                if type(field) == 'function' then functions[field] = true end end end \
        local count = 0 \
        for f in pairs(functions) do count = count + 1 pcall(f) \
            for a = 1, 9 do pcall(f, values()[a]) \
                for b = 1, 9 do pcall(f, values()[a], values()[b]) \
                    for c = 1, 9 do pcall(f, values()[a], values()[b], values()[c]) end end end end \
        return count";
    let (_server, mut client) = start(&[("loglevel", "warning")])?;
    assert!(eval(&mut client, source)?.parse::<u32>()? > 100);
    Ok(())
}

#[test]
fn deep_nesting_is_an_error_and_no_crash() -> Result<()> {
    const DEEP: &[(&str, &str)] = &[
        ("cmsgpack.unpack(('\\145'):rep(1e6))", "stack overflow"),
        ("cjson.decode_max_depth(1e9) cjson.decode(('['):rep(1e6))", "too many nested"),
        ("cjson.encode_max_depth(1e9) local t = {} t.t = t cjson.encode(t)", "excessive nesting"),
        ("('a'):rep(3e5):find(('a?'):rep(3e5))", "pattern too complex"),
        ("error(select(2, loadstring(('('):rep(1e5))))", "too many syntax levels"),
        ("error(setmetatable({}, {__index = error, __newindex = error}))", "unknown error"),
        // The deepest recursion of a library, below the deepest of the interpreter.
        (
            "local function dive() pcall(string.gsub, 'a', 'a', dive) \
            pcall(string.find, ('a'):rep(2000), ('a-'):rep(2000)) cjson.decode(('{\"a\":'):rep(2000)) end dive()",
            "too many nested",
        ),
    ];
    let (_server, mut client) = start(&[])?;
    for (source, error) in DEEP {
        let reply = eval(&mut client, &format!("local _ = 0; {source}"))?;
        assert!(reply.starts_with("-ERR") && reply.contains(error), "{source}: {reply}");
    }
    Ok(())
}

#[test]
fn only_evaluated_scripts_are_evicted_and_loaded_ones_are_bounded() -> Result<()> {
    let (_server, mut client) = start(SMALL)?;
    let digest = client.call(&["SCRIPT", "LOAD", "return 'kept'"])?;
    client
        .pipeline((0..600).map(|number| ["EVAL".into(), format!("return {number}"), "0".into()]))?;
    assert_eq!(client.info("memory", "number_of_cached_scripts")?, "501");
    let large = |number: usize| format!("return #'{}'", number.to_string().repeat(100_000));
    for number in 10..60 {
        assert_eq!(eval(&mut client, &large(number))?, "200000");
    }
    let loads =
        client.pipeline((10..30).map(|number| ["SCRIPT".into(), "LOAD".into(), large(number)]))?;
    assert!(!loads[0].is_error() && loads[19].to_string().contains("half of lua-memory-limit"));
    expect(&mut client, &format!("EVALSHA {} 0", digest.text()?), r#""kept""#)
}

#[test]
fn a_script_that_meets_a_long_command_starts_again_unnoticed() -> Result<()> {
    let (server, mut client) = start(&[("inline-work-limit", "100")])?;
    fill(&mut client, "SADD source", (0..30_000).map(|number| [format!("member{number}")]))?;
    let (mut long, mut listener) = (server.client()?, server.client()?);
    listener.run("SUBSCRIBE news")?;
    let source = "redis.log(3, 'attempt') redis.call('PUBLISH', 'news', redis.call('INCR', 'runs')) \
        return (pcall(redis.call, 'SADD', 'target', 'x'))";
    let mut runs = 0;
    while server.log()?.matches("script: attempt").count() == runs {
        runs += 1;
        ensure!(runs < 20, "the script never had to wait");
        long.send(&["SUNIONSTORE", "target", "source", "target"]);
        long.flush()?;
        sleep(Duration::from_millis(10));
        client.run_ok("MULTI")?;
        client.call(&["FUNCTION", "LOAD", &library(&format!("f{runs}"), "return 1")])?;
        client.call(&["EVAL", source, "0"])?;
        expect(&mut client, "EXEC", &format!(r#"["f{runs}", 1]"#))?;
        assert_eq!(listener.read()?.to_string(), format!(r#"["message", "news", "{runs}"]"#));
        long.read()?;
    }
    expect(&mut listener, "PING", r#"["pong", ""]"#)?;
    expect(&mut client, "GET runs", &format!(r#""{runs}""#))
}

/// A function that had to wait for a key used to run again with its library's local variables as
/// the first attempt had left them.
#[test]
fn a_function_that_meets_a_long_command_changes_its_library_once() -> Result<()> {
    // The first state is saved and restored. The others cannot be, so the function waits first.
    const COUNTERS: &[&str] = &[
        "local runs, seen = 0, {list = {}} local function count() runs = runs + 1 \
            seen.list[#seen.list + 1] = runs seen[runs] = not seen[runs] \
            return seen[runs] and #seen.list == runs and runs end",
        "local runs, large = 0, {} for i = 1, 10000 do large[i] = i end \
            local function count() runs = runs + large[1] return runs end",
        "local step local function count() step = step or coroutine.wrap(function() \
            for runs = 1, 1e9 do coroutine.yield(runs) end end) return step() end",
    ];
    let (server, mut client) = start(&[("inline-work-limit", "100")])?;
    fill(&mut client, "SADD source", (0..30_000).map(|number| [format!("member{number}")]))?;
    let mut long = server.client()?;
    for counter in COUNTERS {
        let source = format!(
            "#!lua name=counter\n{counter} redis.register_function('count', function(keys) \
                redis.log(3, 'attempt') local runs = count() \
                redis.call('SADD', keys[1], 'x') return runs end)"
        );
        client.call(&["FUNCTION", "LOAD", "REPLACE", &source])?;
        expect(&mut client, "FCALL count 1 other", "1")?;
        for runs in [2, 4] {
            let mut begin_long_command = || -> Result<()> {
                long.send(&["SUNIONSTORE", "target", "source", "target"]);
                long.flush()?;
                sleep(Duration::from_millis(10));
                Ok(())
            };
            begin_long_command()?;
            expect(&mut client, "FCALL count 1 target", &runs.to_string())?;
            // Here the function finishes, and a later command makes the whole transaction wait.
            begin_long_command()?;
            client.run_ok("MULTI")?;
            client.run("FCALL count 1 other")?;
            client.run("SREM target absent")?;
            expect(&mut client, "EXEC", &format!("[{}, 0]", runs + 1))?;
            long.read()?;
            long.read()?;
        }
    }
    let attempts = server.log()?.matches("script: attempt").count();
    ensure!(attempts > 5 * COUNTERS.len(), "no function had to start again");
    Ok(())
}

#[test]
fn a_waiter_sees_only_what_a_script_leaves() -> Result<()> {
    on_both(|server| {
        let (mut client, mut waiter) = (server.client()?, server.client()?);
        waiter.send(&["BLPOP", "queue", "0"]);
        waiter.flush()?;
        wait_until(|| Ok(client.info("clients", "blocked_clients")? == "1"))?;
        eval(
            &mut client,
            "redis.call('RPUSH', 'queue', 'a', 'b') redis.call('LPOP', 'queue') error()",
        )?;
        assert_eq!(waiter.read()?.to_string(), r#"["queue", "b"]"#);
        Ok(())
    })
}

#[test]
fn libraries_survive_flushes_and_crashes() -> Result<()> {
    let (mut server, mut client) = start(&[])?;
    for name in ["kept", "replaced", "deleted"] {
        client.call(&["FUNCTION", "LOAD", &library(name, "return 1")])?;
    }
    client.run_ok("DEBUG EVICT")?;
    client.call(&["FUNCTION", "LOAD", "REPLACE", &library("replaced", "return 2")])?;
    client.run_ok("FUNCTION DELETE deleted")?;
    client.run_ok("FLUSHALL")?;
    for restart in [Server::kill_and_restart, Server::restart] {
        restart(&mut server)?;
        client = server.client()?;
        assert_eq!(client.info("memory", "number_of_libraries")?, "2");
        expect(&mut client, "FCALL kept 0", "1")?;
        expect(&mut client, "FCALL replaced 0", "2")?;
        expect(&mut client, "FCALL deleted 0", "-ERR Function not found")?;
    }
    client.run_ok("FUNCTION FLUSH")?;
    server.kill_and_restart()?;
    expect(&mut server.client()?, "FUNCTION LIST", "[]")
}

#[test]
fn function_dumps_go_to_redis_and_back() -> Result<()> {
    if skip_without(Program::Redis)? {
        return Ok(());
    }
    let ((_server, mut ours), redis) = (start(&[])?, Server::start(Program::Redis, &[])?);
    let mut theirs = redis.client()?;
    // Redis compresses this.
    let result = format!("return #'{}'", "ab".repeat(10_000));
    ours.call(&["FUNCTION", "LOAD", &library("long", &result)])?;
    let copy = |from: &mut Client, to: &mut Client, policy: &[u8]| -> Result<Reply> {
        let payload = from.run("FUNCTION DUMP")?;
        to.call(&[b"FUNCTION", &b"RESTORE"[..], payload.bytes()?, policy])
    };
    assert_eq!(copy(&mut ours, &mut theirs, b"APPEND")?, Reply::ok());
    theirs.call(&["FUNCTION", "LOAD", &library("added", "return 1")])?;
    assert_eq!(
        copy(&mut theirs, &mut ours, b"APPEND")?,
        Reply::error("ERR Library long already exists")
    );
    expect(&mut ours, "FCALL added 0", "-ERR Function not found")?;
    assert_eq!(copy(&mut theirs, &mut ours, b"REPLACE")?, Reply::ok());
    expect(&mut ours, "FCALL added 0", "1")?;
    expect(&mut ours, "FCALL long 0", "20000")
}

#[test]
fn a_logged_text_stays_on_its_line() -> Result<()> {
    let (server, mut client) = start(&[])?;
    eval(&mut client, "redis.log(redis.LOG_WARNING, 'one\\ntwo', 3)")?;
    assert!(server.log()?.contains("script: one\\ntwo 3\n"));
    Ok(())
}
