//! Moving several elements from one list to another.

use thermocline_proto::request::OwnedRequest;
use thermocline_storage::types::List;
use thermocline_storage::{CommandBatch, End, Kind};

use super::ends::{MOVED_KEYS, end, popping, pushing};
use crate::commands::prelude::*;
use crate::state::events::blocking::{Block, Timeout};

const COST: &str = "O(log n + count)";

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("lmovem", -5, lmovem).emits_only_by_handler().grows().keys(MOVED_KEYS)
        .doc("source destination <LEFT | RIGHT> <LEFT | RIGHT> [<COUNT count | EXACTLY count> <OBO | BULK>]", "Moves several elements, one by one or in their order, from an end of one list to an end of another.", COST),
    Command::write("blmovem", -6, blmovem).emits_only_by_handler().grows().keys(MOVED_KEYS).blocking()
        .doc("source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout [<COUNT count | EXACTLY count> <OBO | BULK>]", "Like LMOVEM, but waits for enough elements.", COST),
];

struct Move<'a> {
    source: &'a [u8],
    target: &'a [u8],
    from: End,
    to: End,
    /// Nothing moves unless the source has this many elements.
    least: u64,
    most: u64,
    keeps_order: bool,
}

impl<'a> Move<'a> {
    /// Reads the keys and the ends.
    fn parse(args: &mut Args<'a>) -> Outcome<Self> {
        let (source, target) = (args.bytes()?, args.bytes()?);
        let (from, to) = (end(args)?, end(args)?);
        Ok(Self { source, target, from, to, least: 1, most: 1, keeps_order: false })
    }

    fn read_amount(&mut self, mut args: Args<'_>) -> Outcome {
        if args.is_empty() {
            return Ok(());
        }
        let is_exact = args.eat("EXACTLY");
        if !is_exact && !args.eat("COUNT") {
            return Err(Error::SYNTAX);
        }
        self.most = args.at_least(1, "ERR count should be greater than 0")?;
        self.least = if is_exact { self.most } else { 1 };
        self.keeps_order = args.eat("BULK");
        if !self.keeps_order && !args.eat("OBO") {
            return Err(Error::SYNTAX);
        }
        args.end()
    }

    /// Tells whether there were enough elements. If not, nothing is replied. Replicas are sent
    /// pushes and a pop, since only Redis 8.10 has this command.
    fn run(&self, txn: &mut Txn<'_>, out: &mut Output) -> Outcome<bool> {
        let mut source = List::open(txn, self.source)?;
        if source.len() < self.least {
            return Ok(false);
        }
        let is_one_list = self.source == self.target;
        let mut other = (!is_one_list).then(|| List::open(txn, self.target)).transpose()?;
        let count = self.most.min(source.len());
        let copied = self.in_pushing_order(txn, &source, count)?;
        let elements = copied.as_request();
        out.array(count);
        for index in 0..elements.len() {
            let index = if self.to == End::Back { index } else { elements.len() - 1 - index };
            out.bulk_or_null(elements.get(index));
        }
        out.check()?;

        // Elements that return to the end which they left are replaced in place, and any others are
        // pushed before they are popped. So a list that is moved onto itself is never deleted.
        txn.events().set(pushing(self.to));
        txn.replication().drop_draft();
        if is_one_list && self.from == self.to {
            for (depth, element) in (0..).zip(elements.iter().rev()) {
                let rank = if self.to == End::Front { depth } else { source.len() - 1 - depth };
                source.set(txn, rank, element)?;
                txn.replication().send(&[b"LSET", self.source, &digits(rank), element]);
            }
            txn.events().add(popping(self.from));
            return Ok(true);
        }
        let head = [pushing(self.to).as_bytes(), self.target];
        let mut pushes = CommandBatch::new(txn.db(), &head, &[]);
        let mut writer = other.as_mut().unwrap_or(&mut source).writer(self.to);
        for element in elements.iter() {
            writer.push(txn, element)?;
            pushes.push(txn, &[element]);
        }
        writer.finish(txn)?;
        pushes.flush(txn);
        if is_one_list {
            txn.events().add(popping(self.from));
        }
        txn.events().set(popping(self.from));
        propagate_as!(txn, popping(self.from).as_bytes(), self.source, digits(count));
        source.remove_range(txn, source.ranks_at(self.from, count))?;
        Ok(true)
    }

    fn in_pushing_order(
        &self,
        view: &mut View<'_>,
        source: &List,
        count: u64,
    ) -> Outcome<OwnedRequest> {
        let direction = match (self.keeps_order, self.to) {
            (false, _) => self.from.inward(),
            (true, End::Front) => End::Back.inward(),
            (true, End::Back) => End::Front.inward(),
        };
        let mut copied = OwnedRequest::default();
        let mut elements = source.elements(source.ranks_at(self.from, count), direction);
        while let Some(element) = elements.next(view)? {
            view.spend(1)?;
            copied.push(element);
        }
        Ok(copied)
    }
}

fn lmovem(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut request = Move::parse(&mut args)?;
    request.read_amount(args)?;
    if !request.run(txn, out)? {
        out.null_array();
    }
    Ok(())
}

fn blmovem(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let mut request = Move::parse(&mut args)?;
    let timeout = Timeout::seconds(args.bytes()?)?;
    request.read_amount(args)?;
    if request.run(txn, out)? {
        return Ok(());
    }
    Block::on([request.source], Kind::List, timeout).wait(out)
}
