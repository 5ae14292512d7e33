//! Commands that only a primary may send.

use anyhow::Result;

use super::ties::behind_peers;

#[test]
fn a_slot_migration_and_pfdebug_cost_no_full_copy() -> Result<()> {
    behind_peers(&[], |primary, replica| {
        primary.expect("PFADD sparse a b c", "1")?;
        let payload = primary.client.run("DUMP sparse")?;
        for key in ["moved", "listed"] {
            let words = [b"RESTORE-ASKING", key.as_bytes(), b"0", payload.bytes()?];
            assert!(!primary.client.call(&words)?.is_error());
        }
        primary.expect("PFDEBUG TODENSE sparse", "1")?;
        primary.client.run("PFDEBUG GETREG listed")?.items()?;
        replica.catch_up(primary)?;
        let read = "MGET sparse moved listed";
        assert!(replica.client.run(read)? == primary.client.run(read)?);
        assert_eq!(primary.syncs()?, (1, 0));
        replica.expect_error("PFDEBUG TODENSE moved", "ERR unknown command")
    })
}
