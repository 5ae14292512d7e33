//! Reading a file, a record at a time.

use std::io::BufRead;

use super::error::{Error, Problem};
use super::input::Input;
use super::value_reader::Source;
use super::version::Dialect;
use super::{Value, codes, module};
use crate::number::parse_u64;

/// Earlier versions end without a checksum.
const FIRST_CHECKED_VERSION: u16 = 5;

pub enum Record<'r, R> {
    Aux {
        name: Vec<u8>,
        value: Vec<u8>,
    },
    /// The source of a function library.
    Library(Vec<u8>),
    /// Keys that another node has sent as it stores them.
    Shipment(Vec<u8>),
    /// A key. If its value is left unread, it is checked and skipped.
    Key {
        db: u32,
        name: Vec<u8>,
        deadline: Option<u64>,
        value: Value<'r, R>,
    },
}

/// A [`Record`], up to where its value starts.
enum Head {
    Aux(Vec<u8>, Vec<u8>),
    Library(Vec<u8>),
    Shipment(Vec<u8>),
    Key(Vec<u8>, Option<u64>),
    End,
}

/// Reads an RDB file, and takes no byte beyond its end from the input. The checksum comes last, so
/// nothing that was read is to be trusted before then.
pub struct Reader<R> {
    source: Source<R>,
    version: u16,
    db: u32,
    has_ended: bool,
    accepts_shipments: bool,
}

impl<R: BufRead> Reader<R> {
    pub fn open(input: R) -> Result<Self, Error> {
        let mut input = Input::with_checksum(input);
        let (version, dialect) =
            read_header(&mut input).map_err(|problem| Error::new(problem, None, None))?;
        Ok(Self {
            source: Source::new(input, dialect),
            version,
            db: 0,
            has_ended: false,
            accepts_shipments: false,
        })
    }

    /// The keys in a shipment are not checked as others are, so the input must be a trusted node's.
    pub fn accept_shipments(&mut self) {
        self.accepts_shipments = true;
    }

    /// The number of bytes read.
    pub fn offset(&self) -> u64 {
        self.source.input.offset()
    }

    /// Reads a record, or returns `None` at the end, once the checksum has been verified.
    pub fn next_record(&mut self) -> Result<Option<Record<'_, R>>, Error> {
        if let Some(value) = self.source.value() {
            value.read(|_| Ok::<_, Error>(()))?;
        }
        Ok(match self.read_head().map_err(|problem| self.source.locate(problem))? {
            Head::Aux(name, value) => Some(Record::Aux { name, value }),
            Head::Library(source) => Some(Record::Library(source)),
            Head::Shipment(bytes) => Some(Record::Shipment(bytes)),
            Head::Key(name, deadline) => {
                let db = self.db;
                self.source.value().map(|value| Record::Key { db, name, deadline, value })
            }
            Head::End => None,
        })
    }

    fn read_head(&mut self) -> Result<Head, Problem> {
        let Source { input, key, dialect, templates, .. } = &mut self.source;
        let mut name_buffer = key.take().unwrap_or_default();
        let mut deadline = None;
        let mut has_metadata = false;
        while !self.has_ended {
            match input.byte()? {
                codes::DEADLINE => deadline = input.time()?,
                codes::DEADLINE_SECONDS => {
                    deadline = Some(i32::from_le_bytes(input.array()?).max(0) as u64 * 1000);
                }
                codes::SELECT => {
                    self.db = u32::try_from(input.length()?)
                        .map_err(|_| Problem::Damaged("a database's number is out of range"))?;
                }
                codes::FREQUENCY => _ = input.byte()?,
                codes::IDLE_TIME => input.skip_lengths(1)?,
                codes::DATABASE_SIZE => input.skip_lengths(2)?,
                codes::SLOT_INFO => input.skip_lengths(3)?,
                codes::AUX => return Ok(Head::Aux(input.owned_string()?, input.owned_string()?)),
                codes::LIBRARY => return Ok(Head::Library(input.owned_string()?)),
                codes::SHIPMENT if self.accepts_shipments => {
                    return Ok(Head::Shipment(input.owned_string()?));
                }
                codes::FUNCTION_EARLY => {
                    return unsupported("the functions of a release candidate of Redis 7.0");
                }
                codes::MODULE_AUX => {
                    let name = module::name_of(input.length()?);
                    // These say whether the record comes before or after the keys.
                    input.skip_lengths(2)?;
                    if !module::skip_items(input)? {
                        return unsupported(format!("the data of the module {name}"));
                    }
                }
                codes::HASH_TEMPLATE if *dialect == Dialect::Redis => {
                    templates.read_template(input)?;
                }
                codes::VALKEY_SLOT_IMPORT if *dialect == Dialect::Valkey => {
                    return unsupported("slots that Valkey was halfway through importing");
                }
                codes::KEY_METADATA => {
                    skip_metadata(input)?;
                    has_metadata = true;
                }
                codes::END => {
                    verify_end(input, self.version)?;
                    self.has_ended = true;
                }
                code => {
                    let name = input.string(&mut name_buffer)?.to_vec();
                    *key = Some(name_buffer);
                    if has_metadata {
                        return unsupported("a module's metadata");
                    }
                    return self.source.expect_value(code).map(|()| Head::Key(name, deadline));
                }
            }
        }
        Ok(Head::End)
    }
}

fn unsupported(what: impl Into<String>) -> Result<Head, Problem> {
    Err(Problem::Unsupported(what.into()))
}

fn read_header(input: &mut Input<impl BufRead>) -> Result<(u16, Dialect), Problem> {
    let (dialect, digits) = match &input.array()? {
        b"REDIS" => (Dialect::Redis, input.array::<4>()?.to_vec()),
        b"VALKE" if input.byte()? == b'Y' => (Dialect::Valkey, input.array::<3>()?.to_vec()),
        _ => return Err(Problem::NotRdb),
    };
    let version = digits.iter().all(u8::is_ascii_digit).then(|| parse_u64(&digits)).flatten();
    let version = version.ok_or(Problem::NotRdb)? as u16;
    if version == 0 || Dialect::of(version) != Some(dialect) {
        return Err(Problem::Version(version));
    }
    Ok((version, dialect))
}

fn verify_end(input: &mut Input<impl BufRead>, version: u16) -> Result<(), Problem> {
    let actual = input.end_checksum()?;
    let stated = if version >= FIRST_CHECKED_VERSION { input.array()? } else { [0; 8] };
    input.consume()?;
    // Under `rdbchecksum no`, Redis writes zero.
    if [0, actual].contains(&u64::from_le_bytes(stated)) { Ok(()) } else { Err(Problem::Checksum) }
}

/// Skips what modules have attached to a key, so that the refusal can name the key.
fn skip_metadata(input: &mut Input<impl BufRead>) -> Result<(), Problem> {
    for _ in 0..input.length()? {
        let _class = input.array::<4>()?;
        module::skip_items(input)?;
    }
    Ok(())
}
