//! Publishing and subscribing.

use thermocline_proto::request::encode;

use crate::commands::help::help;
use crate::commands::prelude::*;
use crate::state::cluster::Publication;
use crate::state::command::{self, Scope};
use crate::state::events::channels::Topic::{self, Channel, Pattern, Shard};
use crate::state::events::notifications;
use crate::state::limits::{client_memory, expect_room_for_names};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::control("subscribe", -2, |c, args, out| subscribe(c, Channel, args, out))
        .subscribes(Channel).always_served()
        .doc("channel [channel ...]", "Listens to channels.", ""),
    Command::control("psubscribe", -2, |c, args, out| subscribe(c, Pattern, args, out))
        .subscribes(Pattern).always_served()
        .doc("pattern [pattern ...]", "Listens to the channels that match patterns.", ""),
    Command::control("ssubscribe", -2, |c, args, out| subscribe(c, Shard, args, out))
        .subscribes(Shard).routed_by(1, -1).always_served()
        .doc("shardchannel [shardchannel ...]", "Listens to shard channels.", ""),
    Command::control("unsubscribe", -1, |c, args, out| unsubscribe(c, Channel, args, out))
        .changes_subscriptions().always_served()
        .doc("[channel [channel ...]]", "Stops listening to some channels, or to all.", ""),
    Command::control("punsubscribe", -1, |c, args, out| unsubscribe(c, Pattern, args, out))
        .changes_subscriptions().always_served()
        .doc("[pattern [pattern ...]]", "Stops listening to some patterns, or to all.", ""),
    Command::control("sunsubscribe", -1, |c, args, out| unsubscribe(c, Shard, args, out))
        .changes_subscriptions().routed_by(1, -1).always_served()
        .doc("[shardchannel [shardchannel ...]]", "Stops listening to some shard channels, or to all.", ""),
    Command::detachable("publish", 3, |c, args, out| publish(c, Channel, args, out))
        .fast().publishes(Channel).served_when_stale()
        .doc("channel message", "Sends a message to a channel's subscribers.", ""),
    Command::detachable("spublish", 3, |c, args, out| publish(c, Shard, args, out))
        .fast().publishes(Shard).routed_by(1, 1).served_when_stale()
        .doc("shardchannel message", "Sends a message to a shard channel's subscribers.", ""),
    Command::control("pubsub|channels", -2, |c, args, out| list(c, Channel, args, out)).always_served()
        .doc("[pattern]", "Lists the channels that have subscribers.", ""),
    Command::control("pubsub|shardchannels", -2, |c, args, out| list(c, Shard, args, out)).always_served()
        .doc("[pattern]", "Lists the shard channels that have subscribers.", ""),
    Command::control("pubsub|numsub", -2, |c, args, out| count(c, Channel, args, out)).always_served()
        .doc("[channel [channel ...]]", "Counts the subscribers of channels.", ""),
    Command::control("pubsub|shardnumsub", -2, |c, args, out| count(c, Shard, args, out)).always_served()
        .doc("[shardchannel [shardchannel ...]]", "Counts the subscribers of shard channels.", ""),
    Command::control("pubsub|numpat", 2, numpat).always_served()
        .doc("", "Counts the patterns that have subscribers.", ""),
    Command::control("pubsub|help", 2, help).uncategorized().always_served()
        .doc("", "Describes the subcommands.", ""),
];

fn subscribe(
    context: &mut Context<'_, '_>,
    topic: Topic,
    args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    if topic == Shard && context.client.is_nested() {
        return Err("ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING client".into());
    }
    if topic == Pattern {
        args.clone().try_for_each(|pattern| command::pattern(pattern).map(drop))?;
    }
    if let Some(weight) = context.client.subscriptions.weight_with(topic, args.clone()) {
        expect_room_for_names(context.server, "subscriptions", weight)?;
    }
    for name in args.clone() {
        set(context, topic, name, true);
        confirm(context, args.command, topic, Some(name), out);
    }
    Ok(())
}

fn unsubscribe(
    context: &mut Context<'_, '_>,
    topic: Topic,
    args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let all = if args.is_empty() { context.client.subscriptions.names(topic) } else { Vec::new() };
    if args.is_empty() && all.is_empty() {
        confirm(context, args.command, topic, None, out);
    }
    for name in args.clone().chain(all.iter().map(|name| &**name)) {
        set(context, topic, name, false);
        confirm(context, args.command, topic, Some(name), out);
    }
    Ok(())
}

fn set(context: &mut Context<'_, '_>, topic: Topic, name: &[u8], is_subscribed: bool) {
    if context.server.channels.set(context.client, topic, name, is_subscribed) {
        let name = name.to_vec();
        context.on_rollback(move |Context { server, client, .. }| {
            server.channels.set(client, topic, &name, !is_subscribed);
        });
    }
}

fn confirm(
    context: &Context<'_, '_>,
    command: &str,
    topic: Topic,
    name: Option<&[u8]>,
    out: &mut Output,
) {
    out.aggregate(Aggregate::Push, 3);
    out.bulk(command);
    out.bulk_or_null(name);
    out.integer(context.client.subscriptions.count(topic));
}

/// On a node of a cluster the message goes straight to the other nodes, and so not to replicas.
fn publish(scope: &mut Scope<'_, '_>, topic: Topic, args: Args<'_>, out: &mut Output) -> Outcome {
    deliver(scope, topic, args.clone(), out)?;
    if scope.server.cluster().is_some() {
        scope.txn.replication().drop_draft();
        let (mut request, is_for_shard) = (Vec::new(), topic == Shard);
        let head = [&b"CLUSTER"[..], b"DELIVER", if is_for_shard { b"SHARD" } else { b"CHANNEL" }];
        encode(head.into_iter().chain(args), &mut request);
        scope.client.deferred_bytes += request.len() + size_of::<Publication>();
        let publication = Publication { request, is_for_shard };
        scope.client.on_commit(|_, client| client.publications.push(publication));
    }
    Ok(())
}

/// Sends a message to this server's own subscribers.
pub fn deliver(
    Scope { server, client, txn }: &mut Scope<'_, '_>,
    topic: Topic,
    mut args: Args<'_>,
    out: &mut Output,
) -> Outcome {
    let (channel, message) = (args.bytes()?, args.bytes()?);
    let before = client.outbox.len();
    // A script's or transaction's messages all reach memory by its end, so they need a limit.
    let own = size_of_val(&client.outbox[..]) + client.deferred_bytes;
    if own > 0 && client.is_nested() && own + client_memory::held() > client_memory::limit() {
        return Err("ERR the messages that are waiting to be sent take too much memory".into());
    }
    if txn.is_detached() {
        // Clients may subscribe before the commit, so the receivers are only found then.
        txn.expect_to_lock()?;
        notifications::defer_message(txn, topic, channel, message);
        let mut receivers = 0usize;
        server.channels.publish(topic, channel, message, |_, _| receivers += 1);
        if receivers > 0 {
            client.deferred_bytes += channel.len() + message.len();
        }
        out.integer(receivers);
        return Ok(());
    }
    server.channels.publish(topic, channel, message, |mailbox, push| {
        client.outbox.push((mailbox.clone(), push, txn.change_count()));
    });
    out.integer(client.outbox.len() - before);
    Ok(())
}

fn list(context: &Context<'_, '_>, topic: Topic, mut args: Args<'_>, out: &mut Output) -> Outcome {
    if args.len() > 1 {
        return Err(args.bad_subcommand());
    }
    let names =
        context.server.channels.names(topic, args.next().map(command::pattern).transpose()?);
    out.array(names.len() as u64);
    for name in names {
        out.bulk(name);
    }
    Ok(())
}

fn count(context: &Context<'_, '_>, topic: Topic, args: Args<'_>, out: &mut Output) -> Outcome {
    out.array(2 * args.len() as u64);
    for name in args {
        out.bulk(name);
        out.integer(context.server.channels.subscriber_count(topic, name));
    }
    Ok(())
}

fn numpat(context: &mut Context<'_, '_>, _: Args<'_>, out: &mut Output) -> Outcome {
    out.integer(context.server.channels.count(Pattern));
    Ok(())
}
