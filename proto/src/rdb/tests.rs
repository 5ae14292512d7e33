//! The reader against real files, damaged ones and random ones; and the writer against the reader.

use std::io::{BufRead, BufReader};

use fastrand::Rng;

use super::listpack::Listpack;
use super::packed::{Container, Items};
use super::*;

const FIXTURES: [&[u8]; 7] = [
    include_bytes!("../../fixtures/redis-6.2.rdb"),
    include_bytes!("../../fixtures/redis-7.0.rdb"),
    include_bytes!("../../fixtures/redis-7.2.rdb"),
    include_bytes!("../../fixtures/redis-7.4.rdb"),
    include_bytes!("../../fixtures/redis-8.6.rdb"),
    include_bytes!("../../fixtures/redis-8.8.rdb"),
    include_bytes!("../../fixtures/valkey-9.1.rdb"),
];

/// A file without a checksum.
fn file(header: &str, records: &[&[u8]]) -> Vec<u8> {
    [header.as_bytes(), &records.concat(), &[codes::END], &[0; 8]].concat()
}

/// A line for each record and each piece.
fn read(input: impl BufRead) -> Result<Vec<String>, Error> {
    let (mut reader, mut lines) = (Reader::open(input)?, Vec::new());
    while let Some(record) = reader.next_record()? {
        match record {
            Record::Aux { name, value } => lines.push(format!("{name:?} {value:?}")),
            Record::Shipment(_) => unreachable!("none is accepted"),
            Record::Library(source) => lines.push(format!("{source:?}")),
            Record::Key { db, name, deadline, value } => {
                lines.push(format!("{db} {} {deadline:?}", name.escape_ascii()));
                value.read(|piece| {
                    lines.push(describe(piece));
                    Ok::<_, Error>(())
                })?;
            }
        }
    }
    Ok(lines)
}

fn describe(piece: Piece<'_>) -> String {
    match piece {
        Piece::Text { bytes, .. } | Piece::Element(bytes) => bytes.escape_ascii().to_string(),
        Piece::Scored { member, score } => format!("{}={score}", member.escape_ascii()),
        Piece::Field { name, value, deadline } => {
            format!("{}={}@{}", name.escape_ascii(), value.escape_ascii(), deadline.unwrap_or(0))
        }
        Piece::Entry { id, fields } => format!("{id} {:?}", fields.collect::<Vec<_>>()),
        Piece::Node(node) => format!("{} {}", node.entries, node.size),
        _ => format!("{piece:?}"),
    }
}

/// Reads no value, which has each of them checked and passed over.
fn check(input: &[u8]) -> Result<(), Error> {
    let mut reader = Reader::open(input)?;
    while reader.next_record()?.is_some() {}
    Ok(())
}

fn refusal(input: &[u8]) -> String {
    check(input).unwrap_err().to_string()
}

#[test]
fn a_file_reads_the_same_a_byte_at_a_time_and_leaves_what_follows() {
    for fixture in FIXTURES {
        let followed = [fixture, b"*1\r\n"].concat();
        let mut rest = &followed[..];
        let lines = read(&mut rest).unwrap();
        assert_eq!(rest, b"*1\r\n");
        assert!(lines.len() > 700 && lines == read(BufReader::with_capacity(1, fixture)).unwrap());
    }
}

/// No server since Redis 2.6, 4.0 or a release candidate of 7.4 writes these, but all read them.
#[test]
fn old_encodings_are_read() {
    for (code, value, expected) in [
        (3, &b"\x03\x01a\x031.5\x01b\xfe\x01c\xff"[..], "a=1.5 b=inf c=-inf"),
        (9, b"\x0e\x02\x01a\x01\x02bxx\x01c\x01\x00d\xff", "a=b@0 c=d@0"),
        (10, b"\x10\x10\0\0\0\x0d\0\0\0\x02\0\0\x01a\x03\xf8\xff", "a 7"),
        (22, b"\x02\x67\x10\x01a\x01b\x00\x01c\x01d", "a=b@10000 c=d@0"),
        (23, b"\x11\x11\0\0\0\x03\0\x81a\x02\x81b\x02\xf1\x10\x27\x03\xff", "a=b@10000"),
    ] {
        let lines = read(&file("REDIS0012", &[&[code], b"\x01k", value])[..]);
        assert_eq!(lines.unwrap()[1..].join(" "), expected);
    }
    let hints = file("REDIS0012", &[b"\xf4\x01\x02\x03\xfe\x05\xfd\x02\0\0\0\x00\x01k\x01v"]);
    assert_eq!(read(&hints[..]).unwrap(), ["5 k Some(2000)", "v"]);
    assert_eq!(read(&b"REDIS0004\x00\x01k\x01v\xff"[..]).unwrap(), ["0 k None", "v"]);
}

/// A listpack as a string of an RDB.
fn packed(items: &[&str]) -> Vec<u8> {
    let mut listpack = Listpack::default();
    items.iter().for_each(|item| listpack.push_text(item.as_bytes()));
    let bytes = Listpack::default().joined(&listpack, |parts| parts.concat()).unwrap();
    [&[bytes.len() as u8], &bytes[..]].concat()
}

#[test]
fn compact_hashes_are_read_as_plain_ones() {
    let templates: &[u8] = b"\xf2\x00\x01\x01x\xf2\x41\x00\x02\xc0\x07\x04name";
    let hash =
        |code, parts: &[&[u8]]| file("REDIS0015", &[templates, &[code], b"\x01k", &parts.concat()]);
    let (plain_names, plain_values) = (b"\x01\x02\x017\x04name", b"\xc0\x2a\x03Ada");
    let packed_names = &[b"\x00", &packed(&["7", "name"])[..]].concat();
    for bytes in [
        hash(29, &[packed_names, &packed(&["0", "42", "Ada"])]),
        hash(29, &[plain_names, &packed(&["9", "42", "Ada"])]),
        hash(30, &[&packed(&["256", "42", "Ada"])]),
        hash(31, &[packed_names, plain_values]),
        hash(31, &[plain_names, plain_values]),
        hash(32, &[b"\x41\x00", plain_values]),
    ] {
        assert_eq!(read(&bytes[..]).unwrap(), ["0 k None", "7=42@0", "name=Ada@0"]);
        (0..bytes.len()).for_each(|len| assert!(check(&bytes[..len]).is_err()));
    }
    for (bytes, expected) in [
        (hash(30, &[&packed(&["1", "42"])]), r#"template is missing, in key "k""#),
        (hash(32, &[b"\x01\x01v"]), "template is missing"),
        (hash(30, &[&packed(&["256", "42"])]), "does not match its template"),
        (hash(30, &[&packed(&["0", "42", "Ada"])]), "does not match its template"),
        (hash(31, &[b"\x02"]), "of no known kind"),
        (file("REDIS0015", &[templates, templates]), "declared twice"),
    ] {
        assert!(refusal(&bytes).contains(expected), "{}", refusal(&bytes));
    }
}

#[test]
fn what_cannot_be_held_is_refused_by_key_and_name() {
    let module = b"\x81\x30\x16\xe5\xa2\x89\x82\x14\x04";
    let cases: [(_, &[&[u8]], _); 11] = [
        ("REDIS0009", &[b"\x07\x03doc", module], r#"the module type MBbloomCF, in key "doc""#),
        ("REDIS0009", &[b"\xf7", module, b"\x02\x01\x02\x01\x00"], "the module MBbloomCF"),
        ("REDIS0009", &[b"\xf7", module, b"\x02\x01\x05\x01x\x00"], "the module MBbloomCF"),
        ("REDIS0014", &[b"\x1c\x02a\n"], r#"the type array, in key "a\n""#),
        ("REDIS0013", &[b"\xf3\x01name\x05\x01x\x00\x00\x01k"], r#"metadata, in key "k""#),
        ("VALKEY080", &[b"\xf3"], "halfway through importing"),
        ("VALKEY080", &[b"\x18\x01k"], r#"type 24 is unknown, in key "k""#),
        ("VALKEY081", &[b"\x17\x01k"], r#"the type path hash, in key "k""#),
        ("REDIS0016", &[], "RDB version 16 is unknown"),
        ("VALKEY082", &[], "RDB version 82 is unknown"),
        ("*1\r\n$4\r\nPING", &[], "not an RDB file"),
    ];
    for (header, records, expected) in cases {
        let message = refusal(&file(header, records));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn known_types_are_read_from_the_newest_versions_and_past_empty_module_records() {
    let key = b"\x00\x01k\x01v";
    let empty = b"\xf7\x81\xb1\xc7\x6d\xca\x97\xb4\xd0\x01\x02\x01\x02\x00\x00";
    for bytes in [
        file("REDIS0015", &[key]),
        file("VALKEY081", &[key]),
        file("REDIS0011", &[empty, key, empty]),
    ] {
        assert_eq!(read(&bytes[..]).unwrap(), ["0 k None", "v"]);
    }
    for (version, is_read) in [(15, true), (16, false), (81, true), (82, false)] {
        let mut payload = vec![codes::STRING, 1, b'v', version, 0];
        payload.extend(crc_fast::checksum(CHECKSUM, &payload).to_le_bytes());
        assert_eq!(Payload::open(&payload).is_some_and(|mut it| it.value().is_ok()), is_read);
    }
}

#[test]
fn any_cut_and_any_flipped_bit_is_an_error() {
    let (fixture, mut rng) = (FIXTURES[5], Rng::with_seed(1));
    for index in (0..fixture.len()).filter(|index| index % 7 == 0 || fixture.len() - index < 12) {
        assert!(refusal(&fixture[..index]).starts_with("the RDB is cut off"));
        let mut damaged = fixture.to_vec();
        damaged[index] ^= 1 << rng.u8(..8);
        assert!(check(&damaged).is_err(), "at {index}");
    }
}

#[test]
fn a_declared_length_allocates_nothing() {
    let (huge, large) = (b"\x81\x7f\xff\xff\xff\xff\xff\xff\xff", b"\x80\x3f\xff\xff\xff");
    for code in (0..=codes::TEMPLATED_HASH).filter(|code| ![6, 7, 8].contains(code)) {
        for length in [&huge[..], large] {
            for value in [length.repeat(3), [b"\xc3", length, length].concat()] {
                assert!(check(&[b"REDIS0014", &[code][..], b"\x01k", &value].concat()).is_err());
            }
        }
    }
}

#[test]
fn a_long_compressed_string_comes_in_pieces() {
    let (mut rng, mut compressed, mut expected) = (Rng::with_seed(1), Vec::new(), Vec::new());
    while expected.len() < 500_000 {
        let literal: Vec<_> = (0..rng.usize(1..=32)).map(|_| rng.u8(..)).collect();
        compressed.extend([&[literal.len() as u8 - 1], &literal[..]].concat());
        expected.extend(literal);
        let reach = expected.len().min(8192);
        let (distance, len) = (*rng.choice(&[1, 3.min(reach), reach]).unwrap(), rng.usize(9..=264));
        let [high, low] = (distance as u16 - 1).to_be_bytes();
        compressed.extend([0xe0 | high, (len - 9) as u8, low]);
        (0..len).for_each(|_| expected.push(expected[expected.len() - distance]));
    }
    let length = |len: usize| [&[0x80], &(len as u32).to_be_bytes()[..]].concat();
    let head = [b"\x00\x01k\xc3", &length(compressed.len())[..], &length(expected.len())].concat();
    let lines = read(&file("REDIS0009", &[&head, &compressed])[..]).unwrap();
    assert!(lines.len() == 9 && lines[1..].concat() == expected.escape_ascii().to_string());
}

#[test]
fn listpack_items_of_every_width_come_back() {
    let edges = [7, 12, 15, 23, 31, 62].map(|bits| 1i64 << bits);
    let numbers = edges.iter().flat_map(|edge| [edge - 1, *edge, -edge, -edge - 1]);
    let texts =
        [0, 63, 64, 125, 126, 4095, 4096, 16_377, 16_378, 16_379].map(|len| "x".repeat(len));
    let texts: Vec<_> = numbers.map(|number| number.to_string()).chain(texts).collect();
    let mut listpack = Listpack::default();
    texts.iter().for_each(|text| listpack.push_text(text.as_bytes()));
    let bytes = Listpack::default().joined(&listpack, |parts| parts.concat()).unwrap();
    let mut items = Items::of(Container::Listpack, &bytes).unwrap();
    texts.iter().for_each(|text| assert_eq!(*items.expect().unwrap().text(), *text.as_bytes()));
    assert!(items.next().unwrap().is_none());
}

/// Redis 8.8 crashes on what 7.4 writes for an item of this one size, so both forms are in use.
#[test]
fn an_item_s_size_may_start_with_a_zero() {
    for size in [&b"\x7f\xff"[..], b"\x00\xff\xff"] {
        let item = [b"\xf0\xfa\x3f\0\0", &[b'x'; 16_378][..], size, b"\x05\x01"].concat();
        let mut rest = &item[..];
        assert_eq!(listpack::take_item(&mut rest).unwrap().text().len(), 16_378);
        assert_eq!(rest, b"\x05\x01");
    }
}

#[test]
fn what_is_written_is_read() {
    let write = |version| -> std::io::Result<Vec<u8>> {
        let mut writer = Writer::new(Vec::new(), version)?;
        writer.aux(b"a", b"b")?;
        writer.library(b"c")?;
        let mut text = writer.key(0, b"text", Some(5)).text(70_000)?;
        (0..7).try_for_each(|_| text.push(&[b'x'; 10_000]))?;
        let mut hash = writer.key(3, b"hash", None).hash(2, Some(100))?;
        hash.push(b"a", b"1", None)?;
        hash.push(b"b", b"2", Some(100))?;
        writer.finish()
    };
    let (first, second) = ("x".repeat(65_536), "x".repeat(70_000 - 65_536));
    let expected =
        ["[97] [98]", "[99]", "0 text Some(5)", &first, &second, "3 hash None", "a=1@0", "b=2@100"];
    for version in [Version::Redis74, Version::Valkey9] {
        assert!(read(&write(version).unwrap()[..]).unwrap() == expected);
    }
    let message = write(Version::Redis72).unwrap_err().to_string();
    assert_eq!(message, "RDB version 11 cannot hold the deadlines of hash fields");
}

/// Each key of the fixtures as a record of its own, with the header that it needs.
fn keys_of_fixtures() -> Vec<(&'static [u8], &'static [u8])> {
    let mut keys = Vec::new();
    for fixture in FIXTURES {
        let (mut reader, mut start) = (Reader::open(fixture).unwrap(), 9);
        while let Some(record) = reader.next_record().unwrap() {
            if let Record::Key { value, .. } = record {
                value.read(|_| Ok::<_, Error>(())).unwrap();
                keys.push((&fixture[..9], &fixture[start..reader.offset() as usize]));
            }
            start = reader.offset() as usize;
        }
    }
    keys
}

/// `THERMOCLINE_FUZZ` sets the number of rounds, and `THERMOCLINE_SEED` the seed.
#[test]
fn mutated_records_never_panic() {
    let knob = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (mut rng, keys) = (Rng::with_seed(knob("THERMOCLINE_SEED", 1)), keys_of_fixtures());
    let (rounds, mut accepted) = (knob("THERMOCLINE_FUZZ", 40_000), 0);
    for _ in 0..rounds {
        let (header, record) = keys[rng.usize(..keys.len())];
        let mut record = record.to_vec();
        for _ in 0..rng.u8(1..4) {
            let (at, other) = (rng.usize(..record.len()), keys[rng.usize(..keys.len())].1);
            match rng.u8(..6) {
                0 => record[0] = rng.u8(..34),
                1 => record[at] ^= 1 << rng.u8(..8),
                2 => record[at] = rng.u8(..),
                3 => record[at] = *rng.choice(b"\0\x01\x7f\x80\x81\xc3\xf0\xf4\xfe\xff").unwrap(),
                4 => drop(record.splice(at..=at, [0x81; 1].into_iter().chain([0xff; 8]))),
                _ => drop(record.splice(at.., other[rng.usize(..other.len())..].iter().copied())),
            }
        }
        accepted += u64::from(check(&file("", &[header, &record])).is_ok());
    }
    assert!((rounds / 20..rounds / 2).contains(&accepted), "{accepted} were accepted");
}
