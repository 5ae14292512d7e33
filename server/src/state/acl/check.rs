//! The checks on a client's passwords and requests. What they refuse is logged.

use std::time::{SystemTime, UNIX_EPOCH};

use thermocline_proto::request::Request;

use super::denial::{Denial, Occasion, Reason};
use super::log::Event;
use super::user::Digest;
use crate::state::clients::Client;
use crate::state::clients::mailbox::Mailbox;
use crate::state::command::{Args, Command, Error, Flags, Outcome, public_name};
use crate::state::server::Server;

const NO_AUTH: Error = Error::fixed("NOAUTH Authentication required.");

/// Logs the client in. If that fails, it keeps its account. `args` are those of `AUTH` or `HELLO`.
pub fn authenticate(
    server: &Server,
    client: &mut Client,
    args: &Args<'_>,
    (name, password): (&[u8], &[u8]),
) -> Outcome {
    // The password is hashed first, so that an unknown name is no quicker to refuse.
    let digest = Digest::of(password);
    let account = server.acl.accounts.read().get(name).cloned();
    let Some(account) = account.filter(|account| account.user().accepts(digest)) else {
        client.last_command = Some(args.command);
        let occasion = if client.is_nested() { Occasion::Exec } else { Occasion::Request };
        let object = public_name(args.command, args.name_as_sent());
        record_undoably(server, client, Event::new(Reason::Auth, occasion, object, name));
        return Err("WRONGPASS invalid username-password pair or user is disabled.".into());
    };
    let old = client.log_in(account);
    client.on_rollback(|context| drop(context.client.log_in(old)));
    Ok(())
}

/// Fails unless the client may run the request now, or on [`Occasion::Queueing`] queue it.
#[inline]
pub fn check(
    server: &Server,
    client: &mut Client,
    (command, request): (&Command, Request<'_>),
    occasion: Occasion,
) -> Outcome {
    if client.account.is_unrestricted() {
        return Ok(());
    }
    check_restricted(server, client, (command, request), occasion)
}

fn check_restricted(
    server: &Server,
    client: &mut Client,
    (command, request): (&Command, Request<'_>),
    occasion: Occasion,
) -> Outcome {
    let Some(user) = server.acl.user_for(&client.account) else {
        return if command.flags.contains(Flags::NO_AUTH) { Ok(()) } else { Err(NO_AUTH) };
    };
    if matches!(occasion, Occasion::Request | Occasion::Queueing) {
        // The ACL log shows the client's outer command, even if an inner one is denied.
        client.last_command = Some(command.name);
    }
    if let Err(denial) = user.check(command, request) {
        let event = Event::new(denial.reason, occasion, denial.object, &client.account.name);
        match occasion {
            // A script's denials get no undo step, since any number of steps could pile up.
            Occasion::Script => record(server, event, &describe(server, client)),
            _ => record_undoably(server, client, event),
        }
        return Err(denial.error(&client.account.name, occasion));
    }
    if let Some(refuse_key_patterns) = command.refuse_key_patterns
        && occasion != Occasion::Queueing
        && !user.may_read_any_key_in(command, request)
    {
        return refuse_key_patterns(Args::new(command, request));
    }
    Ok(())
}

/// Like [`check`], as a blocked command is about to be served.
pub fn check_blocked(
    server: &Server,
    mailbox: &Mailbox,
    command: &Command,
    request: Request<'_>,
) -> Outcome {
    let account = mailbox.account();
    if account.is_unrestricted() {
        return Ok(());
    }
    let user = server.acl.user_for(&account).ok_or(NO_AUTH)?;
    user.check(command, request).map_err(|denial @ Denial { reason, object, .. }| {
        let event = Event::new(reason, Occasion::Request, object, &account.name);
        record(server, event, &mailbox.describe(server, mailbox.profile.state(), true));
        denial.error(&account.name, Occasion::Request)
    })
}

/// Whether the client may run the request. A denial is not logged.
pub fn permits(server: &Server, client: &Client, command: &Command, request: Request<'_>) -> bool {
    server.acl.user_for(&client.account).is_some_and(|user| user.check(command, request).is_ok())
}

fn record_undoably(server: &Server, client: &mut Client, event: Event) {
    record(server, event.clone(), &describe(server, client));
    client.on_rollback(move |context| context.server.acl.log.lock().retract(&event));
}

fn describe(server: &Server, client: &Client) -> String {
    client.mailbox.describe(server, client.mailbox.profile.state().renewed(client), false)
}

fn record(server: &Server, event: Event, client_info: &str) {
    let now_ms =
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let len_max = server.settings().acllog_max_len;
    server.acl.log.lock().record(event, client_info.as_bytes(), now_ms, len_max);
}
