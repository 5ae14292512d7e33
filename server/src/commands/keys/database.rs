//! Commands on whole databases.

use thermocline_proto::number::parse_i64;
use thermocline_storage::{KeyPattern, keyspace};

use super::DANGEROUS_KEYSPACE;
use crate::commands::prelude::*;
use crate::state::command::Scope;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::read("dbsize", 1, dbsize).fast().keys(&[]).in_categories(Categories::KEYSPACE).fans_out("all_shards", "agg_sum")
        .doc("", "Counts the keys, exactly.", "O(1)"),
    Command::detachable("flushdb", -1, flushdb).flags(Flags::WRITE).in_categories(DANGEROUS_KEYSPACE)
        .fans_out("all_shards", "all_succeeded")
        .doc("[ASYNC | SYNC]", "Deletes every key of the selected database.", "O(1)"),
    Command::detachable("flushall", -1, flushall).flags(Flags::WRITE).in_categories(DANGEROUS_KEYSPACE)
        .fans_out("all_shards", "all_succeeded")
        .doc("[ASYNC | SYNC]", "Deletes every key of every database.", "O(databases)"),
    Command::detachable("swapdb", 3, swapdb).fast().flags(Flags::WRITE).in_categories(DANGEROUS_KEYSPACE)
        .in_cluster(|_| Err("ERR SWAPDB is not allowed in cluster mode".into()))
        .doc("index1 index2", "Exchanges two databases.", "O(1)"),
];

fn existing(view: &View<'_>, number: i64) -> Outcome<u32> {
    let number = u32::try_from(number).ok().filter(|number| *number < view.database_count());
    number.ok_or("ERR DB index is out of range".into())
}

/// Reads the number of a database.
pub fn number(view: &View<'_>, args: &mut Args<'_>) -> Outcome<u32> {
    existing(view, args.within(i32::MIN.into(), i32::MAX.into())?)
}

fn dbsize(view: &mut View<'_>, _: Args<'_>, out: &mut Output) -> Outcome {
    view.lock_matching(KeyPattern::ANY)?;
    out.integer(keyspace::key_counts(view, view.db()).keys);
    Ok(())
}

/// Empties databases. With `SYNC` or `ASYNC` alike, the keys vanish at once and their disk space is
/// freed in the background.
fn flush(
    Scope { client, txn, .. }: &mut Scope<'_, '_>,
    mut args: Args<'_>,
    only: Option<u32>,
    out: &mut Output,
) -> Outcome {
    let _ = args.eat("ASYNC") || args.eat("SYNC");
    args.end()?;
    let mut keys = 0;
    for db in only.map_or(0..txn.database_count(), |db| db..db + 1) {
        keys += keyspace::flush(txn, db)?;
    }
    let command = args.command.to_uppercase();
    if txn.is_applying() {
        tracing::info!(db = only, keys, "{command} from the primary or an append-only file");
    } else {
        client.on_commit(move |server, client| {
            // The slots that were arriving have been emptied too.
            server.cluster().inspect(|cluster| cluster.end_imports());
            tracing::info!(
                db = only,
                keys,
                client = client.id(),
                peer = client.mailbox.endpoints.peer(),
                user = &*String::from_utf8_lossy(&client.account.name),
                "{command} by a client"
            );
        });
    }
    out.ok();
    Ok(())
}

fn flushdb(scope: &mut Scope<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    let db = scope.txn.db();
    flush(scope, args, Some(db), out)
}

fn flushall(scope: &mut Scope<'_, '_>, args: Args<'_>, out: &mut Output) -> Outcome {
    flush(scope, args, None, out)
}

fn swapdb(Scope { txn, .. }: &mut Scope<'_, '_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut index = |message: &'static str| -> Outcome<i64> {
        Ok(parse_i64(args.bytes()?).filter(|index| i32::try_from(*index).is_ok()).ok_or(message)?)
    };
    let (first, second) =
        (index("ERR invalid first DB index")?, index("ERR invalid second DB index")?);
    let (first, second) = (existing(txn, first)?, existing(txn, second)?);
    if first != second {
        if keyspace::has_slots(txn, first) || keyspace::has_slots(txn, second) {
            return Err(
                "ERR SWAPDB cannot swap a database that a cluster has moved slots of".into()
            );
        }
        keyspace::swap(txn, first, second)?;
    }
    out.ok();
    Ok(())
}
