//! Links the shared libraries that a prebuilt RocksDB needs, and gives any RocksDB a faster CRC. Link
//! arguments are not inherited, so the server crate runs this script too.

use std::path::Path;

/// `rocksdb::crc32c::Extend`. See `storage/src/cold/crc.rs`.
const ROCKSDB_CRC: &str = "_ZN7rocksdb6crc32c6ExtendEjPKcm";

/// The codecs that a prebuilt RocksDB may have beside those that the binding compiles.
const OTHER_CODECS: [&str; 2] = ["libsnappy.so.1", "libz.so.1"];

fn main() {
    println!("cargo::rustc-link-arg=-Wl,--defsym={ROCKSDB_CRC}=thermocline_extend_crc");
    println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol={ROCKSDB_CRC}");
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    println!("cargo::rerun-if-env-changed=ROCKSDB_COMPILE");
    if let Ok(directory) = std::env::var("ROCKSDB_LIB_DIR")
        && std::env::var_os("ROCKSDB_COMPILE").is_none()
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
        for codec in OTHER_CODECS.iter().filter(|name| Path::new(&directory).join(name).exists()) {
            println!("cargo::rustc-link-lib=dylib:+verbatim={codec}");
        }
    }
}
