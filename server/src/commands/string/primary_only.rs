//! The string commands that only a primary may send.

use thermocline_storage::types::StringValue;

use crate::commands::prelude::*;
use crate::commands::primary_only::{Lifetime, counted};

pub const COMMANDS: &[Command] = &[
    Command::write("msetex", -4, msetex).emits("set"),
    Command::write("delex", -2, delete).emits("del"),
    Command::write("delifeq", 3, delete).emits("del"),
];

fn msetex(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    let pairs = counted(&mut args, 2)?.pairs().ok_or(Error::Arity)?;
    let mut lifetime = Lifetime::Given(None);
    while let Some(keyword) = args.keyword() {
        lifetime.read(txn, &keyword, &mut args)?;
    }
    txn.prefetch_keys(pairs.clone().map(|(key, _)| key))?;
    for (key, value) in pairs {
        let entry = txn.open(key)?;
        let deadline = if let Lifetime::Given(given) = lifetime { given } else { entry.deadline() };
        StringValue::set(txn, entry, value, deadline)?;
        if let Lifetime::Given(Some(_)) = lifetime {
            txn.events().add("expire");
        }
    }
    Ok(())
}

fn delete(txn: &mut Txn<'_>, mut args: Args<'_>, _: &mut Output) -> Outcome {
    txn.open(args.bytes()?)?.delete(txn)?;
    Ok(())
}
