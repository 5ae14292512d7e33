//! The requests of a row, written as in `redis-cli`, with slots that each turn fills in.
//!
//! A lone `;` ends a command. `5x( … )` repeats its words for five elements in a row, and `*( … )`
//! for a batch of those that are being loaded. [`Slot`] lists the slots. One that describes an
//! element may name another than the drawn one: `<m@first>`, `<m@last>`, `<m@new>` or `<m+9>`.

use std::io::Write;

use anyhow::{Context, Result, bail};
use thermocline_tests::Reply;
use thermocline_tests::client::split;

use super::dataset::{self, Dataset};
use crate::data;
use crate::load::{Argument, Command, Request};
use crate::random::Shuffle;

#[derive(Clone, Copy, PartialEq)]
pub enum Slot {
    /// `<k>`: the turn's key, which no other client uses.
    Key,
    /// `<k2>`: another key of the same client. The two have half their members in common.
    Partner,
    /// `<any>`: a random key of the dataset.
    AnyKey,
    /// `<to>`: where the key's results are stored.
    Destination,
    /// `<none>`: a key that does not exist, and that the row must not leave behind.
    AbsentKey,
    /// `<i>`: the element's rank, or an offset in a string.
    Index,
    /// `<m>`: the element's name.
    Member,
    /// `<score>`: rises with the rank.
    Score,
    /// `<id>`: the element's id in a stream.
    StreamId,
    /// `<bit>`: where the element's word starts in a bitmap.
    Bit,
    /// `<lon>` and `<lat>`: the element's place, on a grid that is as dense at every size.
    Longitude,
    Latitude,
    /// `<order>`: the element of a JSON document.
    Order,
    /// `<document>`: a whole JSON document.
    Document,
    /// `<v>`: a new value.
    Value,
    /// `<own>`: a value that depends only on the key.
    OwnValue,
    /// `<n>`: the number of elements.
    Size,
    /// `<r>`: five random digits.
    Digits,
    /// `<fresh>`: a number that has most likely not been used before.
    Fresh,
    /// `<serial>`: a stream id that is greater than those of earlier turns.
    Serial,
    /// `<reply>`: the last part of the reply to the row's prologue.
    Reply,
    /// `<port>`: that of a second server.
    Port,
}

const SLOTS: [(&str, Slot); 22] = [
    ("k", Slot::Key),
    ("k2", Slot::Partner),
    ("any", Slot::AnyKey),
    ("to", Slot::Destination),
    ("none", Slot::AbsentKey),
    ("i", Slot::Index),
    ("m", Slot::Member),
    ("score", Slot::Score),
    ("id", Slot::StreamId),
    ("bit", Slot::Bit),
    ("lon", Slot::Longitude),
    ("lat", Slot::Latitude),
    ("order", Slot::Order),
    ("document", Slot::Document),
    ("v", Slot::Value),
    ("own", Slot::OwnValue),
    ("n", Slot::Size),
    ("r", Slot::Digits),
    ("fresh", Slot::Fresh),
    ("serial", Slot::Serial),
    ("reply", Slot::Reply),
    ("port", Slot::Port),
];

/// Which element a slot describes.
#[derive(Clone, Copy)]
enum Element {
    Drawn,
    First,
    Last,
    /// One that neither the key nor its partner has.
    New,
    /// So many ranks after the drawn one, or else the last.
    Ahead(u64),
}

enum Piece {
    Text(String),
    Slot(Slot, Element),
}

enum Token {
    Word(Vec<Piece>),
    EndOfCommand,
    /// Without a count, as often as [`Draw::batch`] says.
    Repeat(Option<u64>, Vec<Token>),
}

#[derive(Default)]
pub struct Template(Vec<Token>);

/// What one turn fills the slots with.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    pub dataset: &'a Dataset,
    pub key: u64,
    pub index: u64,
    pub random: u64,
    pub serial: u64,
    pub reply: &'a [u8],
    pub port: u16,
    pub batch: u64,
    /// The drawn index counts in a random order of the elements.
    pub is_shuffled: bool,
    pub repetition: u64,
}

impl<'a> Draw<'a> {
    pub fn new(dataset: &'a Dataset, key: u64) -> Self {
        Self {
            dataset,
            key,
            index: 0,
            random: key,
            serial: 0,
            reply: &[],
            port: 0,
            batch: 0,
            is_shuffled: false,
            repetition: 0,
        }
    }

    fn rank(&self, element: Element) -> u64 {
        let size = self.dataset.size;
        let drawn = self.index + self.repetition;
        match element {
            Element::Drawn if self.is_shuffled => Shuffle::new(size).at(drawn),
            Element::Drawn => drawn % size,
            Element::First => self.repetition,
            Element::Last => size - 1 - self.repetition,
            Element::New => 2 * size + drawn % size,
            Element::Ahead(ranks) => (drawn + ranks).min(size - 1),
        }
    }

    fn write(&self, slot: Slot, element: Element, out: &mut Vec<u8>) {
        let Self { dataset, key, .. } = *self;
        let rank = || self.rank(element);
        let random = || fastrand::Rng::with_seed(self.random.wrapping_add(self.repetition)).u64(..);
        match slot {
            Slot::Key => dataset.key(key).write(out),
            Slot::Partner => dataset.key(key ^ 1).write(out),
            Slot::AnyKey => dataset.key(random() % dataset.keys).write(out),
            Slot::Destination => (dataset.key(key), ":to").write(out),
            Slot::AbsentKey => (dataset.key(key), ":none").write(out),
            Slot::Index => rank().write(out),
            Slot::Member => dataset.write_member(key, rank(), out),
            Slot::Score => data::score(rank()).write(out),
            Slot::StreamId => (rank() + 1, "-0").write(out),
            Slot::Bit => (rank() * 1024).write(out),
            Slot::Longitude => write_degrees(13.0, rank() % dataset.size.isqrt(), out),
            Slot::Latitude => write_degrees(52.0, rank() / dataset.size.isqrt(), out),
            Slot::Order => dataset::write_order(rank(), out),
            Slot::Document => dataset.document().write(out),
            Slot::Value => dataset.value(random()).write(out),
            Slot::OwnValue => dataset.value(key * 7919).write(out),
            Slot::Size => dataset.size.write(out),
            Slot::Digits => (10_000 + random() % 90_000).write(out),
            Slot::Fresh => (1 + (random() >> 16)).write(out),
            Slot::Serial => (1_000_000 + self.serial, "-0").write(out),
            Slot::Reply => self.reply.write(out),
            Slot::Port => u64::from(self.port).write(out),
        }
    }
}

/// A step is between 500 and 900 metres.
fn write_degrees(origin: f64, steps: u64, out: &mut Vec<u8>) {
    write!(out, "{:.3}", origin + 0.008 * steps as f64).expect("a vector takes any bytes");
}

struct Word<'a>(&'a [Piece], &'a Draw<'a>);

impl Argument for Word<'_> {
    fn write(&self, out: &mut Vec<u8>) {
        for piece in self.0 {
            match piece {
                Piece::Text(text) => text.as_str().write(out),
                Piece::Slot(slot, element) => self.1.write(*slot, *element, out),
            }
        }
    }
}

impl Template {
    pub fn parse(text: &str) -> Result<Self> {
        let words = split(text)?.into_iter().map(String::from_utf8);
        let tokens = parse_tokens(&mut words.collect::<Result<Vec<_>, _>>()?.into_iter());
        Ok(Self(tokens.with_context(|| text.to_owned())?))
    }

    pub fn write(&self, draw: &Draw, request: &mut Request) {
        write_tokens(&self.0, draw, request);
    }

    /// The commands of one turn, for a client that sends them one by one.
    pub fn commands(&self, draw: &Draw) -> Result<Vec<Command>> {
        let (mut request, mut frames) = (Request::default(), Vec::new());
        self.write(draw, &mut request);
        request.end_command();
        let count = request.take(&mut frames);
        let mut unread = frames.as_slice();
        let mut commands = Vec::new();
        for _ in 0..count {
            let frame = Reply::read(&mut unread)?;
            let words = frame.items()?.iter().map(|word| word.bytes().map(<[u8]>::to_vec));
            commands.push(words.collect::<Result<_>>()?);
        }
        Ok(commands)
    }

    /// Whether a word outside the repeats is just this slot.
    pub fn has(&self, slot: Slot) -> bool {
        self.0.iter().any(|token| match token {
            Token::Word(pieces) => matches!(pieces[..], [Piece::Slot(it, _)] if it == slot),
            _ => false,
        })
    }
}

fn write_tokens(tokens: &[Token], draw: &Draw, request: &mut Request) {
    for token in tokens {
        match token {
            Token::Word(pieces) => _ = request.arg(Word(pieces, draw)),
            Token::EndOfCommand => request.end_command(),
            Token::Repeat(count, tokens) => {
                for repetition in 0..count.unwrap_or(draw.batch) {
                    write_tokens(tokens, &Draw { repetition, ..*draw }, request);
                }
            }
        }
    }
}

/// Reads up to the end, or to the `)` of the repeat that it is in.
fn parse_tokens(words: &mut impl Iterator<Item = String>) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    while let Some(word) = words.next() {
        tokens.push(match word.as_str() {
            ")" => break,
            ";" => Token::EndOfCommand,
            "*(" => Token::Repeat(None, parse_tokens(words)?),
            _ if let Some(count) = word.strip_suffix("x(") => {
                Token::Repeat(Some(count.parse()?), parse_tokens(words)?)
            }
            _ => Token::Word(parse_word(&word)?),
        });
    }
    Ok(tokens)
}

fn parse_word(mut word: &str) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    while let Some((text, rest)) = word.split_once('<') {
        if !text.is_empty() {
            pieces.push(Piece::Text(text.to_owned()));
        }
        let slot;
        (slot, word) = rest.split_once('>').context("a slot lacks its end")?;
        let (name, element) = slot.split_at(slot.find(['@', '+']).unwrap_or(slot.len()));
        let element = match element {
            "" => Element::Drawn,
            "@first" => Element::First,
            "@last" => Element::Last,
            "@new" => Element::New,
            _ => Element::Ahead(element.parse()?),
        };
        let Some(&(_, slot)) = SLOTS.iter().find(|(known, _)| *known == name) else {
            bail!("there is no slot <{name}>");
        };
        pieces.push(Piece::Slot(slot, element));
    }
    if !word.is_empty() {
        pieces.push(Piece::Text(word.to_owned()));
    }
    Ok(pieces)
}
