//! The kinds of data that rows work on.
//!
//! Rows share their data, so each puts back what it takes. A row that cannot, such as SPOP's, has a
//! kind of its own, whose members no row names.

#[derive(Clone, Copy)]
pub enum Members {
    Text,
    Integers,
    /// Text that sorts as its ranks do.
    Sorted,
}

/// One step in loading a key. Its text is a template.
#[derive(Clone, Copy)]
pub enum Fill {
    Once(&'static str),
    /// A command for each element.
    Each(&'static str),
    /// A command for each batch of elements.
    Batches(&'static str),
    /// The same in random order, which leaves trees as full as real use does.
    Shuffled(&'static str),
}

pub struct Kind {
    pub name: &'static str,
    /// The elements, or the bytes, of a small, a medium and a large key. Zero if there is none.
    pub sizes: [u64; 3],
    /// The length of each element's value. `None` if the key is one value of its size.
    pub value_bytes: Option<u64>,
    pub members: Members,
    pub fill: &'static [Fill],
    /// Commands whose replies no row may change for good.
    #[cfg_attr(not(test), expect(dead_code, reason = "a test holds the rows to it"))]
    pub invariant: &'static str,
}

use Fill::{Batches, Each, Once, Shuffled};

const EXISTS: &str = "EXISTS <k>";
const DIGEST: &str = "DEBUG DIGEST-VALUE <k>";

const fn string(
    name: &'static str,
    sizes: [u64; 3],
    fill: &'static [Fill],
    invariant: &'static str,
) -> Kind {
    Kind { name, sizes, value_bytes: None, members: Members::Text, fill, invariant }
}

const fn collection(name: &'static str, fill: &'static [Fill], invariant: &'static str) -> Kind {
    Kind { value_bytes: Some(20), ..string(name, [8, 200, 10_000], fill, invariant) }
}

const fn integers(name: &'static str, fill: &'static [Fill], invariant: &'static str) -> Kind {
    Kind { members: Members::Integers, ..collection(name, fill, invariant) }
}

const SET: &[Fill] = &[Once("SET <k> <v>")];
const HSET: Fill = Batches("HSET <k> *( <m> <v> )");
const SADD: &[Fill] = &[Shuffled("SADD <k> *( <m> )")];
const ZADD: &[Fill] = &[Shuffled("ZADD <k> *( <score> <m> )")];
const RPUSH: &[Fill] = &[Batches("RPUSH <k> *( <m> )")];
const PFADD: &[Fill] = &[Batches("PFADD <k> *( <m> )")];
const XADD: Fill = Each("XADD <k> <id> job <v>");

#[rustfmt::skip]
pub static KINDS: &[Kind] = &[
    string("string", [20, 4000, 100_000], SET, "STRLEN <k>"),
    string("profile", [250, 0, 0], SET, "STRLEN <k>"),
    string("note", [0, 0, 100_000], SET, EXISTS),
    string("sentence", [20, 100, 400], SET, DIGEST),
    string("session", [100, 4000, 100_000], &[Once("SET <k> <v> EX <r>")], "STRLEN <k>"),
    string("lock", [20, 4000, 100_000], &[Once("SET <k> <own>")], DIGEST),
    string("counter", [5, 0, 0], &[Once("SET <k> <r>")], EXISTS),
    string("decimal", [5, 0, 0], &[Once("SET <k> <r>.5")], EXISTS),
    // An element is a word in every 128 bytes, whose first bit is set.
    collection("bitmap", &[Batches("BITFIELD <k> *( SET i64 <bit> -<fresh> )")], "STRLEN <k>"),
    collection("blank", &[Once("SETBIT <k> <bit@last> 1")], DIGEST),
    collection("hll", PFADD, "PFCOUNT <k>"),
    collection("visitors", PFADD, EXISTS),
    collection("hash", &[HSET], "HLEN <k>"),
    Kind { sizes: [40, 0, 0], value_bytes: Some(100), ..collection("record", &[HSET], "HLEN <k>") },
    integers("tally", &[Batches("HSET <k> *( <m> <r> )")], "HLEN <k>"),
    integers("prices", &[Batches("HSET <k> *( <m> <r>.5 )")], "HLEN <k>"),
    collection("hash-ttl", &[Each("HSETEX <k> EX <r> FIELDS 1 <m> <v>")], "HLEN <k>"),
    collection("set", SADD, DIGEST),
    integers("set-int", SADD, DIGEST),
    collection("pool", SADD, "SCARD <k>"),
    collection("zset", ZADD, DIGEST),
    integers("zset-int", ZADD, DIGEST),
    Kind { members: Members::Sorted, ..collection("words", &[Shuffled("ZADD <k> *( 0 <m> )")], DIGEST) },
    collection("list", RPUSH, DIGEST),
    integers("list-int", RPUSH, DIGEST),
    Kind { value_bytes: Some(50), ..collection("queue", &[Batches("RPUSH <k> *( <v> )")], "LLEN <k>") },
    collection("geo", &[Shuffled("GEOADD <k> *( <lon> <lat> <m> )")], DIGEST),
    // Every entry is pending.
    collection(
        "stream",
        &[XADD, Once("XGROUP CREATE <k> workers 0 ; XREADGROUP GROUP workers ann STREAMS <k> >")],
        "XLEN <k> ; XPENDING <k> workers",
    ),
    collection("log", &[XADD], "XLEN <k>"),
    // An element is an order of 100 bytes, so a document has about 1 KB, 20 KB or 1 MB.
    Kind {
        sizes: [10, 200, 10_000],
        ..collection("json", &[Once("JSON.SET <k> $ <document>")], "JSON.ARRLEN <k> $.orders")
    },
    // There is room for a hundred times the items, so that rows can add some before it scales.
    collection(
        "bloom",
        &[Once("BF.RESERVE <k> 0.01 <n>00"), Batches("BF.MADD <k> *( <m> )")],
        "BF.INFO <k> FILTERS",
    ),
];
