//! Names that Redis or Valkey has and this server lacks. A rule may use them, to no effect, so that
//! their ACL files load while a misspelt `-flushal` is still refused.

pub const CATEGORIES: &[&str] = &["array"];

/// Commands that have no subcommands in Redis, so a rule may name any first argument of theirs.
pub const WITHOUT_SUBCOMMANDS: &[&str] = &["debug"];

pub const COMMANDS: &str = "
    arcount ardel ardelrange arget argetrange argrep arinfo arinsert arlastitems arlen armget armset
    arnext arop arring arscan arseek arset bgrewriteaof cluster|bumpepoch cluster|delslotsrange
    cluster|flushslots cluster|set-config-epoch cluster|syncslots module|help module|list module|load
    module|loadex module|unload pfdebug pfselftest restore-asking trimslots vadd vcard vdim vemb
    vgetattr vinfo vismember vlinks vrandmember vrange vrem vsetattr vsim

    client|import-source cluster|cancelslotmigrations cluster|flushslot cluster|getslotmigrations
    cluster|migrateslots clusterscan script|show
";
