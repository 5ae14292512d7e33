//! Names that Redis has and this server lacks. A rule may use them, to no effect, so that Redis's
//! ACL files load while a misspelt `-flushal` is still refused.

pub const CATEGORIES: &[&str] = &["array"];

pub const COMMANDS: &str = "
    arcount ardel ardelrange arget argetrange argrep arinfo arinsert arlastitems arlen armget armset
    arnext arop arring arscan arseek arset asking bgrewriteaof bgsave client|caching client|getname
    client|getredir client|help client|id client|info client|kill client|list client|no-evict
    client|no-touch client|pause client|reply client|setinfo client|setname client|tracking
    client|trackinginfo client|unblock client|unpause cluster|addslots cluster|addslotsrange
    cluster|bumpepoch cluster|count-failure-reports cluster|countkeysinslot cluster|delslots
    cluster|delslotsrange cluster|failover cluster|flushslots cluster|forget cluster|getkeysinslot
    cluster|help cluster|info cluster|keyslot cluster|links cluster|meet cluster|migration
    cluster|myid cluster|myshardid cluster|nodes cluster|replicas cluster|replicate cluster|reset
    cluster|saveconfig cluster|set-config-epoch cluster|setslot cluster|shards cluster|slaves
    cluster|slot-stats cluster|slots cluster|syncslots command|count command|docs command|getkeys
    command|getkeysandflags command|help command|info command|list config|resetstat delex digest
    dump failover hgetdel hgetex hotkeys|get hotkeys|help hotkeys|reset hotkeys|start hotkeys|stop
    hsetex increx lastsave latency|doctor latency|graph latency|help latency|histogram
    latency|history latency|latest latency|reset lolwut memory|doctor memory|malloc-stats
    memory|purge memory|stats migrate module|help module|list module|load module|loadex
    module|unload monitor msetex pfdebug pfselftest psync readonly readwrite replconf replicaof
    restore restore-asking role save slaveof slowlog|get slowlog|help slowlog|len slowlog|reset sync
    time trimslots vadd vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vrem
    vsetattr vsim wait waitaof xackdel xcfgset xdelex xidmprecord xnack
";
