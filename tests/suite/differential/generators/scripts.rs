//! Scripts that call commands, and scripts that put made-up input through each Lua library.

use super::CommandGroup;
use crate::differential::draft::{Draft, Pool};
use crate::differential::rules::Rule::Exact;

const SCRIPTED: Pool = Pool::Shared("scripted");

pub const GROUP: CommandGroup = CommandGroup {
    name: "scripts",
    pool: SCRIPTED,
    reads: None,
    generators: &[
        (10, "EVAL", Exact, commands),
        (3, "EVAL_RO", Exact, commands),
        (4, "EVAL", Exact, |d| script(d, |d| format!("return {}", value(d, 3)))),
        (10, "EVAL", Exact, patterns),
        (4, "EVAL", Exact, |d| script(d, |d| format!("return cjson.encode({})", value(d, 3)))),
        (6, "EVAL", Exact, json_text),
        (4, "EVAL", Exact, |d| script(d, |d| format!("return cmsgpack.pack({},1)", value(d, 3)))),
        (4, "EVAL", Exact, message_pack),
        (6, "EVAL", Exact, structs),
        (3, "EVAL", Exact, bits),
        (1, "SCRIPT LOAD", Exact, |d| d.arg_of(&["return 1", "return (", "#!lua x\nreturn 1"])),
        (2, "FUNCTION LOAD", Exact, library),
        (1, "FUNCTION DELETE", Exact, |d| d.arg_of(&["a", "b"])),
        (4, "FCALL", Exact, function_call),
        (1, "FCALL_RO", Exact, function_call),
    ],
};

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0", "1", "-1", "2", "7", "31", "32", "-32", "-33", "127", "128", "-128", "-129", "255", "256",
    "65535", "65536", "-32769", "2^31", "-2^31", "-2^31-1", "2^32", "2^53", "-2^63", "0.5", "-1.5",
    "0.1", "1/3", "1e14", "99999999999999", "1e15+0.5", "1e-7", "1700000000123*4096",
];

#[rustfmt::skip]
const CALLS: &[&str] = &[
    "'SET',KEYS[1],ARGV[1]", "'GET',KEYS[1]", "'INCRBY',KEYS[1],3", "'DEL',KEYS[1]",
    "'APPEND',KEYS[2],1/4", "'RPUSH',KEYS[1],ARGV[1],2^53", "'LRANGE',KEYS[1],0,2", "'LPOP',KEYS[2]",
    "'HSET',KEYS[2],'f',ARGV[1]", "'HMGET',KEYS[2],'f','g'", "'ZADD',KEYS[1],0.1,ARGV[1]",
    "'ZRANGE',KEYS[1],0,1,'WITHSCORES'", "'TYPE',KEYS[2]", "'RENAME',KEYS[1],KEYS[2]",
    "'BLPOP',KEYS[1],0", "'GET'", "'NOSUCH'", "'MULTI'", "'PING',{}",
];

/// Shows all of a result's values as text, since a reply would lose fractions and stop at a nil.
const SHOW: &str = "local function show(...) local r={} for i=1,select('#',...) do \
    local v=select(i,...) r[i]=type(v)=='table' and cmsgpack.pack(v) or v~=v and 'nan' or \
    type(v)=='number' and string.format('%.17g',v) or v==cjson.null and 'null' or tostring(v) \
    end return r end";

fn script(d: &mut Draft, source: impl FnOnce(&mut Draft) -> String) -> &mut Draft {
    let source = source(d);
    d.arg(source).arg("0")
}

fn shown(d: &mut Draft, expression: impl FnOnce(&mut Draft) -> String) -> &mut Draft {
    script(d, |d| format!("{SHOW} return show({})", expression(d)))
}

fn repeated(d: &mut Draft, separator: &str, mut part: impl FnMut(&mut Draft) -> String) -> String {
    let count = d.pick(&[0, 1, 1, 2, 2, 3, 4, 6]);
    (0..count).map(|_| part(d)).collect::<Vec<_>>().join(separator)
}

fn pieces(d: &mut Draft, choices: &[&str]) -> String {
    repeated(d, "", |d| d.pick(choices).into())
}

fn body(d: &mut Draft) -> String {
    let calls =
        repeated(d, ",", |d| format!("redis.{}({})", d.pick(&["call", "pcall"]), d.pick(CALLS)));
    format!("redis.setresp({}) return {{{calls}}}", d.pick(&[2, 2, 3]))
}

fn keys_and_argument(d: &mut Draft) -> &mut Draft {
    d.arg("2").key(SCRIPTED).key(SCRIPTED).member()
}

fn commands(d: &mut Draft) -> &mut Draft {
    let source = format!("{}{}", d.pick(&["", "", "#!lua\n", "#!lua flags=no-writes\n"]), body(d));
    keys_and_argument(d.arg(source))
}

fn library(d: &mut Draft) -> &mut Draft {
    let (library, function) = (d.pick(&["a", "b"]), d.pick(&["f", "g", "G"]));
    let (flags, body) = (d.pick(&["", "'no-writes'"]), body(d));
    d.flag(80, &["REPLACE"]).arg(format!(
        "#!lua name={library}\nredis.register_function{{function_name='{function}',\
        flags={{{flags}}},callback=function(KEYS,ARGV) {body} end}}"
    ))
}

fn function_call(d: &mut Draft) -> &mut Draft {
    keys_and_argument(d.arg_of(&["f", "g"]))
}

/// A Lua expression. Its strings are short, so that both servers order its tables alike.
fn value(d: &mut Draft, depth: u32) -> String {
    #[rustfmt::skip]
    const KEYS: &[&str] = &[
        "", "", "", "", "a=", "b=", "[2]=", "[30]=", "[1.5]=", "[true]=", "ok=", "err=", "double=",
    ];
    match d.pick(if depth == 0 { &[0, 1, 2] } else { &[0, 1, 2, 3, 3, 3] }) {
        0 => d.pick(NUMBERS).into(),
        1 => format!("'{}'", pieces(d, &["a", "é", "/", "\"", "\\\\", "\\t", "\\1", "\\127", " "])),
        2 => {
            d.pick(&["true", "false", "nil", "cjson.null", "1/0", "('x'):rep(300)", "type"]).into()
        }
        _ => format!(
            "{{{}}}",
            repeated(d, ",", |d| format!("{}{}", d.pick(KEYS), value(d, depth - 1)))
        ),
    }
}

fn patterns(d: &mut Draft) -> &mut Draft {
    #[rustfmt::skip]
    const ITEMS: &[&str] = &[
        "a", "b", ".", ".", "%a", "%d", "%s", "%W", "%p", "%z", "%.", "[ab]", "[^a]", "[a-c]", "[]a]",
        "[%d-]", "[a-]", "*", "*", "+", "-", "?", "^", "$", "(a*)", "(.)", "(.-)", "()", "(", ")", "%1",
        "%b()", "%b", "%f[%w]", "%f", "%", "[", "]", "\0",
    ];
    const CALLS: &[&str] = &[
        "s:find(p)",
        "s:find(p,n)",
        "s:find(p,n,true)",
        "s:match(p)",
        "s:match(p,n)",
        "s:gsub(p,'<%0%1>')",
        "s:gsub(p,'%2%%%',n)",
        "s:gsub(p,{a='A',b=false,[1]=2,c={}})",
        "s:gsub(p,function(...) return select('#',...)..(...) end)",
        "(function() local r={} for a,b in s:gmatch(p) do r[#r+1]={a,b} end return r end)()",
    ];
    let (call, start) = (d.pick(CALLS), d.pick(&[-99, -2, 0, 1, 2, 3, 99]));
    let subject =
        pieces(d, &["a", "aa", "ab", "b", "c", "1", " ", "(a(b))", "]", "-", "\0", "\x0b"]);
    let pattern = pieces(d, ITEMS);
    script(d, |_| format!("{SHOW} local s,p,n=ARGV[1],ARGV[2] or '',{start} return show({call})"))
        .arg(subject)
        .arg(pattern)
}

fn json(d: &mut Draft, depth: u32) -> String {
    #[rustfmt::skip]
    const WORDS: &[&str] = &[
        "1", "-0.5", "1e3", "12345678901234567890", "true", "false", "null", " 2\n", "0x1f", "+1", "-",
        "01", "Infinity", "-inf", "nul", "", "]", "}", ":", "1 2", "\"", "\0",
    ];
    #[rustfmt::skip]
    const TEXT: &[&str] = &[
        "a", "b", "é", "\\n", "\\\"", "\\/", "\\b", "\\u00e9", "\\u0000", "\\ud83d\\ude00", "\\ud83d",
        "\\ude00", "\\u12", "\\x",
    ];
    let text = |d: &mut Draft| {
        let choices = if d.chance(80) { &TEXT[..10] } else { TEXT };
        format!("\"{}\"", pieces(d, choices))
    };
    match d.pick(if depth == 0 { &[0, 0, 1, 2] } else { &[0, 1, 2, 3, 3, 4, 4] }) {
        0 => d.pick(&WORDS[..8]).into(),
        1 => d.pick(WORDS).into(),
        2 => text(d),
        3 => format!("[{}]", repeated(d, ",", |d| json(d, depth - 1))),
        _ => format!(
            "{{{}}}",
            repeated(d, ",", |d| format!(
                "{}:{}",
                d.pick(&["\"a\"", "\"\\tb\""]),
                json(d, depth - 1)
            ))
        ),
    }
}

fn json_text(d: &mut Draft) -> &mut Draft {
    let text = json(d, 2);
    shown(d, |_| "cjson.decode(ARGV[1])".into()).arg(text)
}

fn message_pack(d: &mut Draft) -> &mut Draft {
    shown(d, |d| {
        let (value, end) = (value(d, 2), d.pick(&[-1, -1, -1, -2, 3]));
        let suffix = d.pick(&["", "", "\\193", "\\207\\255\\1\\2\\3\\4\\5\\6\\7", "\\129\\192\\1"]);
        let (function, rest) = d.pick(&[
            ("unpack", ""),
            ("unpack_one", ",1"),
            ("unpack_limit", ",2"),
            ("unpack_limit", ",-1"),
        ]);
        format!("cmsgpack.{function}(cmsgpack.pack(1,{value}):sub(1,{end})..'{suffix}'{rest})")
    })
}

fn structs(d: &mut Draft) -> &mut Draft {
    #[rustfmt::skip]
    const OPTIONS: &[&str] = &[
        "b", "B", "h", "H", "l", "L", "T", "i", "I", "i3", "I7", "I16", "f", "d", "x", "c", "c2", "c0",
        "s", "<", ">", ">", "!", "!2", "!4", " ", "!3", "i33", "q", "?",
    ];
    shown(d, |d| {
        let format = pieces(d, OPTIONS);
        let values = [(); 4].map(|()| d.pick(NUMBERS)).join(",");
        match d.pick(&[0, 1, 1, 2, 2, 3]) {
            0 => format!("struct.size('{format}')"),
            1 => format!("struct.pack('{format}',{values})"),
            2 => format!("struct.unpack('{format}',struct.pack('{format}',{values}))"),
            _ => format!(
                "struct.unpack('{format}','\\2\\255\\128abc\\0\\1\\2\\3\\4\\5',{})",
                d.pick(&[0, 1, 2, 13])
            ),
        }
    })
}

fn bits(d: &mut Draft) -> &mut Draft {
    #[rustfmt::skip]
    const FUNCTIONS: &[&str] = &[
        "tobit", "bnot", "bswap", "band", "bor", "bxor", "lshift", "rshift", "arshift", "rol", "ror",
        "tohex",
    ];
    shown(d, |d| {
        let argument = |d: &mut Draft| {
            let choices = if d.is_odd() { &["'3'", "'x'", "nil"] } else { NUMBERS };
            d.pick(choices).into()
        };
        format!("bit.{}({})", d.pick(FUNCTIONS), repeated(d, ",", argument))
    })
}
