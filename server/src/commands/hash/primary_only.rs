//! The hash commands that only a primary may send.

use thermocline_storage::types::Hash;

use crate::commands::prelude::*;
use crate::commands::primary_only::{Lifetime, counted};

pub const COMMANDS: &[Command] = &[
    Command::write("hsetex", -6, hsetex).emits("hset"),
    Command::write("hgetdel", -5, hgetdel).emits("hdel"),
];

fn hsetex(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let mut hash = Hash::open(txn, args.bytes()?)?;
    let mut lifetime = Lifetime::Given(None);
    let mut pairs = None;
    while let Some(keyword) = args.keyword() {
        match &*keyword {
            b"FIELDS" => pairs = counted(&mut args, 2)?.pairs(),
            other => lifetime.read(txn, other, &mut args)?,
        }
    }
    if matches!(lifetime, Lifetime::Given(Some(at)) if at >= 1 << 48) {
        return Err("ERR the deadline of a field is too far ahead".into());
    }
    let pairs = pairs.ok_or(Error::SYNTAX)?;
    hash.prefetch(txn, pairs.clone().map(|(field, _)| field))?;
    for (field, value) in pairs {
        match lifetime {
            Lifetime::Kept => hash.update(txn, field, value)?,
            Lifetime::Given(deadline) => hash.store(txn, field, value, deadline)?,
        };
    }
    if let Lifetime::Given(Some(_)) = lifetime {
        txn.events().add("hexpire");
    }
    Ok(())
}

fn hgetdel(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let mut hash = Hash::open(txn, args.bytes()?)?;
    let fields =
        if args.eat("FIELDS") { counted(&mut args, 1)? } else { return Err(Error::SYNTAX) };
    hash.prefetch(txn, fields.clone())?;
    for field in fields {
        hash.remove(txn, field)?;
    }
    args.end()
}
