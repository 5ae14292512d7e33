//! Verifies a B+tree: its nodes, counts, separators and order.

use crate::base::error::Failure;
use crate::base::row::{Part, U48_LEN, u48};
use crate::btree::Order;
use crate::types::verify::fields::Fields;
use crate::types::verify::{Parts, require};

type Items<'a> = Vec<&'a [u8]>;
type Visit<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Failure>;

/// Passes each item of the tree with `root` to `visit`, and returns their number.
pub(crate) fn walk(
    parts: &Parts<'_>,
    name: &[u8],
    root: &[u8],
    order: Order,
    visit: Visit<'_>,
) -> Result<u64, Failure> {
    let mut root = Fields(root);
    let height = root.byte()?;
    let len = root.u48()?;
    let last_number = root.u48()?;
    let mut walk = Walk { parts, name, order, last_number, last_item: None, floor: vec![], visit };
    let found = walk.node(root.0, height)?;
    require!(found == len, "an index counts {len} items, but holds {found}");
    Ok(len)
}

/// Like [`walk`], for a sorted tree whose root is a row of its own, or absent if it is empty.
pub(crate) fn walk_named(parts: &Parts<'_>, name: &[u8], visit: Visit<'_>) -> Result<u64, Failure> {
    match parts.visit(Part::Node, name, &u48(0))? {
        Some(root) => walk(parts, name, &root, Order::Sorted, visit),
        None => Ok(0),
    }
}

/// The items of the two buffers with which `bytes` may start, and what follows them.
pub(crate) fn split_buffers(bytes: &[u8]) -> Result<([Items<'_>; 2], &[u8]), Failure> {
    let mut buffers = [Vec::new(), Vec::new()];
    let Some(rest) = bytes.strip_prefix(&[0xff]) else { return Ok((buffers, bytes)) };
    let mut rest = Fields(rest);
    let mut size = || rest.number(2).map(|size| size as usize);
    let sizes = [(size()?, size()?), (size()?, size()?)];
    for (items, (count, len)) in buffers.iter_mut().zip(sizes) {
        let mut leaf = Fields(rest.bytes(len)?);
        while !leaf.is_empty() {
            items.push(leaf.sized()?);
        }
        require!(items.len() == count, "a buffer counts {count} items, but holds {}", items.len());
    }
    Ok((buffers, rest.0))
}

/// Whether `root` is a leaf without items.
pub(crate) fn is_empty_root(root: &[u8]) -> bool {
    root.len() == 1 + 2 * U48_LEN && root[..=U48_LEN] == [0; 1 + U48_LEN]
}

struct Walk<'a, 'v> {
    parts: &'a Parts<'a>,
    name: &'a [u8],
    order: Order,
    last_number: u64,
    last_item: Option<Vec<u8>>,
    /// The last separator, below which no later item may sort.
    floor: Vec<u8>,
    visit: Visit<'v>,
}

impl Walk<'_, '_> {
    /// Returns the number of items in or under the node.
    fn node(&mut self, node: &[u8], height: u8) -> Result<u64, Failure> {
        require!(!node.is_empty(), "an index has an empty node");
        if height == 0 { self.leaf(Fields(node)) } else { self.inner(node, height) }
    }

    fn leaf(&mut self, mut items: Fields<'_>) -> Result<u64, Failure> {
        let mut count = 0;
        while !items.is_empty() {
            let item = items.sized()?;
            if self.order == Order::Sorted {
                require!(self.last_item.as_deref() < Some(item), "an index is out of order");
                require!(*self.floor <= *item, "an index has an item below its separator");
                item.clone_into(self.last_item.get_or_insert_default());
            }
            (self.visit)(item)?;
            count += 1;
        }
        Ok(count)
    }

    fn inner(&mut self, node: &[u8], height: u8) -> Result<u64, Failure> {
        let is_sorted = self.order == Order::Sorted;
        let (entries, directory) = if is_sorted { split_directory(node)? } else { (node, &[][..]) };
        let mut children = Fields(entries);
        let mut offsets = Vec::new();
        let mut total = 0;
        while !children.is_empty() {
            let offset = (entries.len() - children.0.len()) as u32;
            let number = children.u48()?;
            let count = children.u48()?;
            let separator = children.sized()?;
            require!(is_sorted || separator.is_empty(), "a list has a separator");
            if is_sorted && offset > 0 {
                let is_above = self.last_item.as_deref() < Some(separator);
                require!(is_above, "an index has an item above the next separator");
                separator.clone_into(&mut self.floor);
            }
            require!((1..=self.last_number).contains(&number), "node {number} was never given out");
            let child = self.parts.visit(Part::Node, self.name, &u48(number))?;
            let child = child.ok_or_else(|| Failure::new(format_args!("node {number} is missing")));
            let found = self.node(&child?, height - 1)?;
            require!(found == count, "node {number} is counted as {count} items, but has {found}");
            offsets.push(offset.to_be_bytes());
            total += count;
        }
        require!(total > 0, "an index has an empty node");
        require!(!is_sorted || offsets.as_flattened() == directory, "a node's directory is wrong");
        Ok(total)
    }
}

/// The entries of an inner node of a sorted tree, and its children's offsets.
fn split_directory(node: &[u8]) -> Result<(&[u8], &[u8]), Failure> {
    let split = node.split_last_chunk().and_then(|(rest, children)| {
        rest.split_at_checked(rest.len().checked_sub(4 * u32::from_be_bytes(*children) as usize)?)
    });
    split.ok_or_else(|| Failure::new("a node's directory is wrong"))
}
