//! The commands of a cluster.

mod between_nodes;
mod operating;
mod routing;
mod slots;
mod topology;

use thermocline_proto::number::parse_i64;
use thermocline_proto::slot::SLOT_COUNT;

use crate::cluster::Node;
use crate::commands::prelude::*;
use crate::state::command::Group;
use crate::state::server::Server;

pub const GROUP: Group = Group {
    name: "cluster",
    title: "Cluster",
    categories: Categories::empty(),
    commands: &[
        topology::COMMANDS,
        slots::COMMANDS,
        operating::COMMANDS,
        between_nodes::COMMANDS,
        routing::COMMANDS,
    ],
    primary_only: between_nodes::PRIMARY_ONLY,
    data_type: None,
};

const DISABLED: Error = Error::fixed("ERR This instance has cluster support disabled");

fn member(server: &Server) -> Outcome<Node<'_>> {
    Node::of(server).ok_or(DISABLED)
}

fn slot(argument: &[u8]) -> Outcome<u16> {
    let slot = parse_i64(argument).and_then(|number| u16::try_from(number).ok());
    slot.filter(|slot| *slot < SLOT_COUNT).ok_or("ERR Invalid or out of range slot".into())
}

/// Two arguments that are the first and the last slot of a range.
fn slot_range(args: &mut Args<'_>) -> Outcome<std::ops::RangeInclusive<u16>> {
    let (first, last) = (slot(args.bytes()?)?, slot(args.bytes()?)?);
    if first > last {
        return Err(format!(
            "ERR Start slot number {first} is greater than end slot number {last}"
        )
        .into());
    }
    Ok(first..=last)
}

fn refusal(error: anyhow::Error) -> Error {
    format!("ERR {error:#}").into()
}
