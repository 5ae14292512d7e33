//! Names that Redis or Valkey has and this server lacks. A rule may use them, to no effect, so that
//! their ACL files load while a misspelt `-flushal` is still refused.

pub const CATEGORIES: &[&str] = &["array"];

/// Commands that have no subcommands in Redis, so a rule may name any first argument of theirs.
pub const WITHOUT_SUBCOMMANDS: &[&str] = &["debug"];

pub const COMMANDS: &str = "
    arcount ardel ardelrange arget argetrange argrep arinfo arinsert arlastitems arlen armget armset
    arnext arop arring arscan arseek arset asking bgrewriteaof cluster|addslots
    cluster|addslotsrange cluster|bumpepoch cluster|count-failure-reports cluster|countkeysinslot
    cluster|delslots cluster|delslotsrange cluster|failover cluster|flushslots cluster|forget
    cluster|getkeysinslot cluster|help cluster|info cluster|keyslot cluster|links cluster|meet
    cluster|migration cluster|myid cluster|myshardid cluster|nodes cluster|replicas
    cluster|replicate cluster|reset cluster|saveconfig cluster|set-config-epoch cluster|setslot
    cluster|shards cluster|slaves cluster|slot-stats cluster|slots cluster|syncslots
    module|help module|list module|load
    module|loadex module|unload pfdebug pfselftest restore-asking trimslots vadd vcard vdim vemb
    vgetattr vinfo vismember vlinks vrandmember vrange vrem vsetattr vsim

    client|import-source cluster|cancelslotmigrations cluster|flushslot cluster|getslotmigrations
    cluster|migrateslots clusterscan script|show
";
