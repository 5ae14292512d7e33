//! Commands that the differential test must avoid, or lacks: those whose result is a matter of
//! timing, and those of newer servers.

use fastrand::Rng;

/// `A|B` is either word. `MS` is a few milliseconds, `FIELD` one of a few, and `ID` an early id.
pub const TIMED: &[&str] = &[
    "SET t:string 1 PX MS",
    "SET t:string 2 NX|XX|KEEPTTL",
    "PSETEX t:string MS 3",
    "GETEX t:string PX MS",
    "INCR t:string",
    "INCRBYFLOAT t:string 0.1",
    "PEXPIRE|PEXPIRE|EXPIRE t:string|t:hash|t:set|t:list 9000000",
    "PEXPIRE t:string|t:hash|t:set|t:list MS",
    "PERSIST t:string|t:hash|t:set|t:list",
    "COPY t:string|t:hash|t:set t:copy REPLACE",
    "RENAMENX t:copy t:hash",
    "HSET t:hash FIELD 1 FIELD 2 FIELD 3 FIELD 4",
    "HSET t:hash a 1 b 2 c 3 d 4 e 5 f 6 g 7 h 8",
    "HPEXPIRE t:hash MS FIELDS 5 FIELD FIELD FIELD FIELD FIELD",
    "HPEXPIRE t:hash MS FIELDS 7 a b c d e f g",
    "HEXPIRE t:hash 100000 NX|XX|GT|LT FIELDS 2 FIELD FIELD",
    "HPERSIST t:hash FIELDS 2 FIELD FIELD",
    "HSETNX t:hash FIELD 9",
    "HINCRBY|HINCRBYFLOAT t:hash FIELD 1",
    "HDEL t:hash FIELD h",
    "SADD t:set FIELD FIELD FIELD FIELD",
    "SPOP t:set 1|2|9",
    "SUNIONSTORE t:union t:set t:union",
    "RPUSH t:list string hash",
    "LPOP t:list",
    "SORT t:list BY nosort GET t:* GET t:*->a STORE t:sorted",
    "XADD t:stream MAXLEN ~ 20 * a 1",
    "XGROUP CREATE t:stream g 0",
    "XREADGROUP GROUP g FIELD COUNT 2 STREAMS t:stream >|>|0",
    "XAUTOCLAIM t:stream g FIELD MS 0 COUNT 2",
    "LPUSH t:queue FIELD",
    "ZADD t:board MS FIELD",
    "ZADD t:mixed MS FIELD MS FIELD MS FIELD MS FIELD",
    "ZREMRANGEBYLEX t:mixed [b|[d [e|[g",
    "ZRANGESTORE t:range t:mixed [b|[d [e|[g BYLEX",
    "ZADD t:floats NX|CH 0x10|-0X1p-1 0x20|a 1 0x30",
    "ZINCRBY t:floats 0x2 0x20",
    "ZUNIONSTORE t:weighed 2 t:floats 0x1 WEIGHTS 0x3 1",
    "GEOADD t:places 0x1 0x2 0x3|FIELD",
    "GEOSEARCHSTORE t:near t:places FROMLONLAT 0x1 2 BYRADIUS 0x9 km",
    "PUBLISH t:channel FIELD",
    "EVAL 'redis.call(\"SET\",\"t:clock\",redis.call(\"TIME\")[2]);redis.call(\"SPOP\",\"t:set\")' 0",
    "FUNCTION LOAD REPLACE \"#!lua name=t\\nredis.register_function('t',function()end)\"",
    "FUNCTION DELETE t",
];

/// Each is a client of its own, which waits again as soon as it is served.
pub const BLOCKING: &[&str] = &[
    "BLMOVE t:queue t:taken RIGHT LEFT 0",
    "BRPOP t:nothing t:queue 0",
    "BZPOPMIN t:nothing t:board 0",
    "XREADGROUP GROUP g waiter BLOCK 0 STREAMS t:stream >",
];

/// The words of the commands that only Redis 8.8 can be sent.
pub const NEED_REDIS_88: &[&str] = &["XNACK", "XCFGSET", "XIDMPRECORD", "IDMP", "IDMPAUTO"];

/// A server answers those that it lacks with an error.
pub const NEWER: &[&str] = &[
    "SET t:string 1|2 IFEQ|IFNE 1|2",
    "DELEX t:string IFEQ 1",
    "DELEX t:string",
    "DELIFEQ t:string 2",
    "INCREX t:string BYINT 1 PX MS",
    "MSETEX 2 t:string 1 t:other 2 NX|XX|KEEPTTL",
    "MSETEX 2 t:string 1 t:other 2 EX|PX|PXAT 1|100000",
    "HSETEX t:hash FNX|FXX|KEEPTTL FIELDS 2 FIELD 1 FIELD 2",
    "HSETEX t:hash PX MS|9000000 FIELDS 2 FIELD 1 FIELD 2",
    "HGETEX t:hash PX MS|9000000 FIELDS 1 FIELD",
    "HGETDEL t:hash FIELDS 2 FIELD FIELD",
    "ZUNIONSTORE|ZINTERSTORE t:counts 2 t:set t:board WEIGHTS 2 3 AGGREGATE COUNT",
    "BITOP DIFF|DIFF1|ANDOR|ONE t:bits t:string t:other t:bits",
    "LMOVEM t:list|t:moved t:list|t:moved LEFT|RIGHT LEFT|RIGHT COUNT|EXACTLY 1|2|5 OBO|BULK",
    "GEOSEARCHSTORE t:inside t:places BYPOLYGON 3 0 0 4 0 0|2 4",
    "XADD t:jobs 0-* a 1",
    "XADD t:jobs 0-* a 2",
    "XADD t:jobs 0-* a 3",
    "XADD t:jobs KEEPREF|DELREF|ACKED MAXLEN =|~ 12|30 0-* a 4",
    "XTRIM t:jobs MINID ID KEEPREF|DELREF|ACKED",
    "XGROUP CREATE t:jobs g|h 0",
    "XREADGROUP GROUP g|h FIELD COUNT 4 STREAMS t:jobs >",
    "XREADGROUP GROUP g|h FIELD COUNT 2 CLAIM MS STREAMS t:jobs >",
    "XACK t:jobs g|h ID ID ID ID ID ID",
    "XDELEX t:jobs KEEPREF|DELREF|ACKED IDS 2 ID ID",
    "XACKDEL t:jobs g|h KEEPREF|DELREF|ACKED IDS 3 ID ID ID",
    "XNACK t:jobs g|h SILENT|FAIL|FATAL IDS 2 ID ID",
    "XNACK t:jobs g|h SILENT|FAIL|FATAL IDS 2 ID ID FORCE",
    "XNACK t:jobs g|h FAIL IDS 1 ID RETRYCOUNT 5",
    "XADD t:stream IDMP producer FIELD * a 1",
    "XADD t:stream IDMPAUTO producer * a FIELD",
    "XCFGSET t:stream IDMP-MAXSIZE 2|3",
];

pub fn fill_in(template: &str, rng: &mut Rng) -> String {
    let words = template.split(' ').map(|word| {
        match rng.choice(word.split('|').collect::<Vec<_>>()).unwrap_or_default() {
            "FIELD" => rng.char('a'..='h').into(),
            "ID" => format!("0-{}", rng.u8(1..25)),
            "MS" => rng.u8(1..12).to_string(),
            word => word.into(),
        }
    });
    words.collect::<Vec<String>>().join(" ")
}
