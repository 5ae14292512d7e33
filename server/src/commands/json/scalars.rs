//! Changing numbers, booleans and strings.

use thermocline_proto::json::path::Path;
use thermocline_proto::json::{Kind, Number, text};
use thermocline_storage::types::json::Json;

use super::matches::{Joint, update};
use super::{NOT_STRING, parse_path, reply};
use crate::commands::prelude::*;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::write("json.numincrby", 4, numincrby).emits("json.numincrby").also_reads()
        .doc("key path value", "Adds to numbers.", "O(path)"),
    Command::write("json.nummultby", 4, nummultby).emits("json.nummultby").also_reads()
        .doc("key path value", "Multiplies numbers.", "O(path)"),
    Command::write("json.numpowby", 4, numpowby).emits("json.numpowby").also_reads()
        .doc("key path value", "Raises numbers to a power.", "O(path)"),
    Command::write("json.toggle", 3, toggle).emits("json.toggle").also_reads()
        .doc("key path", "Negates booleans.", "O(path)"),
    Command::write("json.strappend", -3, strappend).emits("json.strappend").grows().also_reads()
        .doc("key [path] value", "Adds to the end of strings.", "O(path)"),
];

fn numincrby(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    calculate(txn, args, out, i64::checked_add, |a, b| a + b)
}

fn nummultby(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    calculate(txn, args, out, i64::checked_mul, |a, b| a * b)
}

fn numpowby(txn: &mut Txn<'_>, args: Args<'_>, out: &mut Output) -> Outcome {
    calculate(txn, args, out, |base, power| base.checked_pow(power.try_into().ok()?), f64::powf)
}

/// Two integers give an integer. Any other pair gives a float.
fn calculate(
    txn: &mut Txn<'_>,
    mut args: Args<'_>,
    out: &mut Output,
    on_integers: fn(i64, i64) -> Option<i64>,
    on_floats: fn(f64, f64) -> f64,
) -> Outcome {
    let key = args.bytes()?;
    let path = parse_path(txn, args.bytes()?)?;
    let operand = Json::parse(txn, args.bytes()?, None)?;
    if operand.kind() != Kind::Number {
        return Err("ERR bad input number".into());
    }
    let operand = Number::of(&operand);
    let joint = if out.is_resp3() {
        Joint::Array
    } else if path.is_legacy {
        Joint::Last("ERR Path does not exist or does not contains a number")
    } else {
        Joint::TextArray
    };
    update(txn, key, &path, (Kind::Number, joint), out, |txn, document, target, out| {
        let old = document.read(txn, target, |_, node| Outcome::Ok(node.number()))?;
        let new = match (old, operand) {
            (Number::Integer(old), Number::Integer(operand)) => {
                Number::Integer(on_integers(old, operand).ok_or("ERR numeric overflow")?)
            }
            _ => match on_floats(old.as_float(), operand.as_float()) {
                new if new.is_finite() => Number::Float(new),
                _ => return Err("ERR result is not a number".into()),
            },
        };
        document.replace(txn, target, &new.into())?;
        match joint {
            Joint::Array => reply::number(new, out),
            Joint::TextArray => out.raw(&new.text()),
            Joint::Last(_) => out.bulk(new.text()),
        }
        Ok(())
    })
}

fn toggle(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let path = parse_path(txn, args.bytes()?)?;
    let joint = Joint::for_path(&path, "ERR Path does not exist or not a bool");
    update(txn, key, &path, (Kind::Boolean, joint), out, |txn, document, target, out| {
        let new = !document.read(txn, target, |_, node| Outcome::Ok(node.is_true()))?;
        document.replace(txn, target, &new.into())?;
        if path.is_legacy {
            out.bulk(new.to_string())
        } else {
            out.flag(new)
        }
        Ok(())
    })
}

fn strappend(txn: &mut Txn<'_>, mut args: Args<'_>, out: &mut Output) -> Outcome {
    let key = args.bytes()?;
    let path = match args.len() {
        1 => Path::legacy_root(),
        2 => parse_path(txn, args.bytes()?)?,
        _ => return Err(Error::Arity),
    };
    let suffix = Json::parse(txn, args.bytes()?, None)?;
    if suffix.kind() != Kind::String {
        return Err(NOT_STRING.into());
    }
    let suffix = text::string(&suffix);
    let joint = Joint::for_path(&path, "ERR Path does not exist or not a string");
    update(txn, key, &path, (Kind::String, joint), out, |txn, document, target, out| {
        out.integer(document.append_string(txn, target, &suffix)?);
        Ok(())
    })
}
