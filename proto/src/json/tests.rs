use fastrand::Rng;

use super::path::Path;
use super::text::Children;
use super::*;

fn canonical(input: &str, precision: Option<Precision>) -> String {
    String::from_utf8(Value::parse(input.as_bytes(), precision).unwrap().to_vec()).unwrap()
}

fn from_cbor(mut input: &[u8]) -> Result<String, Error> {
    let mut encoder = Encoder::default();
    read_cbor(&mut input, &mut |token| {
        encoder.push(token);
        Ok::<_, Error>(())
    })?;
    Ok(String::from_utf8(encoder.finish()).unwrap())
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, alphabet: &[u8]) {
    let (start, other) = (rng.usize(..=bytes.len()), rng.usize(..=bytes.len()));
    let stretch = bytes[start.min(other)..start.max(other)].to_vec();
    let next = (start + 1).min(bytes.len());
    match rng.u8(..5) {
        0 => drop(bytes.drain(start..next)),
        1 => drop(bytes.splice(start..start, stretch)),
        2 => drop(bytes.splice(start..next, [rng.u8(..)])),
        3 => drop(bytes.splice(start..next, rng.choice(alphabet).copied())),
        _ => drop(bytes.splice(start..start, rng.choice(alphabet).copied())),
    }
}

#[test]
fn every_value_has_one_spelling() {
    for (input, expected) in [
        (" [1, 1.0, 1e2, -0, 1E308, 1e16, 1.5e-7] ", "[1,1.0,100.0,-0.0,1e308,1e16,1.5e-7]"),
        (
            "[18446744073709551615,18446744073709551616]",
            "[18446744073709551615,1.8446744073709552e19]",
        ),
        (r#""\u0041\/\u000a\u001F\ud83d\ude00\"""#, "\"A/\\n\\u001f😀\\\"\""),
        (r#"{"b":1,"a":{"x":1,"x":2},"\u0062":[],"":{}}"#, r#"{"b":[],"a":{"x":2},"":{}}"#),
    ] {
        assert_eq!(canonical(input, None), expected);
        assert_eq!(canonical(expected, None), expected);
    }
}

#[test]
fn a_precision_rounds_the_numbers_with_which_an_array_starts() {
    let input = r#"{"a":[3.14159265358979,2,null,0.123456],"b":0.123456}"#;
    for (precision, pi) in [
        (Precision::BrainFloat16, "3.14"),
        (Precision::Float16, "3.14"),
        (Precision::Float32, "3.1415927"),
        (Precision::Float64, "3.14159265358979"),
    ] {
        let expected = format!(r#"{{"a":[{pi},2.0,null,0.123456],"b":0.123456}}"#);
        assert_eq!(canonical(input, Some(precision)), expected);
    }
    assert_eq!(Value::parse(b"[70000]", Some(Precision::Float16)).unwrap_err(), Error::OutOfRange);
}

const CBOR: &[u8] = b"\xa4\x61z\x86\x01\x20\xf9\x3e\x00\xf5\xf6\x62\"\n\
    \x61i\xd8\x4d\x44\xff\xff\x00\x01\
    \x61f\xd8\x55\x44\x9a\x99\x99\x3e\
    \x61b\xda\x00\x01\x00\x00\x42\xc0\x3f";

#[test]
fn cbor_keeps_its_order_and_its_kinds_of_number() {
    let expected = r#"{"z":[1,-1,1.5,true,null,"\"\n"],"i":[-1,256],"f":[0.3],"b":[1.5]}"#;
    assert_eq!(from_cbor(CBOR).unwrap(), expected);
    assert_eq!(from_cbor(&[0x81; 200]), Err(Error::TooDeep));
}

#[test]
fn mutated_documents_are_refused_or_become_canonical() {
    let sound = br#"{"a":[1,-2.5e3,null,true,"x\\\"]"],"\ud83d\ude00\n":{"a":{},"b":[[]]}}"#;
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for round in 0..20_000 {
        let mut input = if round % 2 == 0 { sound.to_vec() } else { CBOR.to_vec() };
        mutate(&mut rng, &mut input, b"{}[]\",:\\0e-. ");
        let text = match round % 2 {
            0 => Value::parse(&input, None).map(|value| value.to_vec()),
            _ => from_cbor(&input).map(String::into_bytes),
        };
        let Ok(text) = text else { continue };
        accepted += 1;
        assert_eq!(*Value::parse(&text, None).unwrap(), *text);
        assert_eq!(text::value_len(&text), text.len());
        if Kind::of(text[0]).is_container() {
            let mut children = Children::of(&text, 0);
            for child in &mut children {
                assert!(Value::parse(&text[child.value(&text)], None).is_ok());
                assert_eq!(text::escape(&text::unescape(child.name(&text))), child.name(&text));
            }
            assert_eq!(children.offset(), text.len() - 1);
        }
    }
    assert!(accepted > 2000, "{accepted}");
}

#[test]
fn mutated_paths_are_read_or_refused_at_a_position() {
    let sound = [
        "$.store.book[*]..author",
        r#"$['a\'b',"c\\"][0,-1][1:-2:3][:]"#,
        "a.[0].b-c..*",
        r#"$[?(@.a >= -1.5 && (@ == 'x' || $.b[?@c] != null) || @.d =~ "a.b")]"#,
    ];
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for round in 0..40_000 {
        let mut input = sound[round % sound.len()].as_bytes().to_vec();
        assert!(round >= sound.len() || Path::parse(&input).is_ok());
        for _ in 0..rng.u8(1..4) {
            mutate(&mut rng, &mut input, b"$@.*[]()?:,'\"\\ -09=!<>~&|");
        }
        match Path::parse(&input) {
            Ok(_) => accepted += 1,
            Err(error) => {
                assert!(matches!(error, Error::Path { position, .. } if position <= input.len()))
            }
        }
    }
    assert!((4000..36_000).contains(&accepted), "{accepted}");
    for (open, close) in [("[?@", "]"), ("[?(((((((((@", ")))))))))]")] {
        let nested = format!("${}{}", open.repeat(10_000), close.repeat(10_000));
        assert!(Path::parse(nested.as_bytes()).is_err());
    }
}
