//! Lets binaries find a prebuilt RocksDB at run time. Link arguments are not inherited, so the
//! server crate runs this script too.

fn main() {
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    println!("cargo::rerun-if-env-changed=ROCKSDB_COMPILE");
    if let Ok(directory) = std::env::var("ROCKSDB_LIB_DIR")
        && std::env::var_os("ROCKSDB_COMPILE").is_none()
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{directory}");
    }
}
