//! `SAVE`, `BGSAVE` and `LASTSAVE`.
//!
//! The data is durable without them: they make an RDB, for use elsewhere.

use thermocline_storage::Stop;

use crate::commands::prelude::*;
use crate::dump_files::Save;
use crate::state::clients::Client;
use crate::state::command::Scope;
use crate::state::server::Server;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::unlocked("save", 1, save)
        .doc("", "Writes the data as it is now to `dbfilename`, as an RDB. Only the caller waits.", "O(data)"),
    Command::detachable("bgsave", -1, bgsave).flags(Flags::ADMIN)
        .doc("[SCHEDULE]", "Does the same in the background.", "O(dirty rows)"),
    Command::control("lastsave", 1, lastsave).fast().always_served().varies()
        .doc("", "Returns the Unix time of the last successful SAVE or BGSAVE, or of the start.", ""),
];

const IN_PROGRESS: Error = Error::fixed("ERR Background save already in progress");

fn failed(error: anyhow::Error) -> Error {
    tracing::error!("cannot save: {error:#}");
    format!("ERR {error:#}").into()
}

fn save(server: &Server, _: &mut Client, _: Args<'_>, out: &mut Output) -> Outcome {
    Save::begin(server).ok_or(IN_PROGRESS)?.write().map_err(failed)?;
    out.ok();
    Ok(())
}

fn bgsave(
    Scope { server, client, txn }: &mut Scope<'_, '_>,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    // `SCHEDULE` means nothing here, since there is no rewrite of an append-only file to wait for.
    args.eat("SCHEDULE");
    args.end()?;
    if server.saves.figures().running_since.is_some() {
        return Err(IN_PROGRESS);
    }
    if client.is_nested() {
        client.on_commit(|server, _| {
            let _ = Save::begin(server).map(Save::write_in_background).transpose().map_err(failed);
        });
        out.status("Background saving scheduled");
    } else if txn.is_inline() {
        // The snapshot is taken before the reply, so that it holds nothing that the client writes next.
        return Err(Stop::Detach.into());
    } else {
        let mut save = Save::begin(server).ok_or(IN_PROGRESS)?;
        save.fix_moment().and_then(|()| save.write_in_background()).map_err(failed)?;
        out.status("Background saving started");
    }
    Ok(())
}

fn lastsave(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(context.server.saves.figures().last_success);
    Ok(())
}
