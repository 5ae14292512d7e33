//! Lets binaries find a prebuilt RocksDB at run time, and gives any RocksDB a faster CRC. Link
//! arguments are not inherited, so the server crate runs this script too.

/// `rocksdb::crc32c::Extend`. See `storage/src/cold/crc.rs`.
const ROCKSDB_CRC: &str = "_ZN7rocksdb6crc32c6ExtendEjPKcm";

fn main() {
    println!("cargo::rustc-link-arg=-Wl,--defsym={ROCKSDB_CRC}=thermocline_extend_crc");
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol={ROCKSDB_CRC}");
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    println!("cargo::rerun-if-env-changed=ROCKSDB_COMPILE");
    if let Ok(directory) = std::env::var("ROCKSDB_LIB_DIR")
        && std::env::var_os("ROCKSDB_COMPILE").is_none()
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }
}
