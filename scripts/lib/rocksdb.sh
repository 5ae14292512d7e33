# shellcheck shell=bash
# Provides one RocksDB library for every cargo profile. Sourced by scripts/setup.
#
# Left alone, librocksdb-sys compiles RocksDB again for each profile and target folder.

CARGO_CONFIG=.cargo/config.toml
CARGO_CONFIG_HEADER="# Written by scripts/setup. Remove this line to keep your own changes."

set_up_rocksdb() {
    # Cargo lets the environment override its configuration, so this library would be used anyway.
    if [[ -n ${ROCKSDB_LIB_DIR:-} ]]; then
        # What was written here for another library would have this one linked statically.
        if grep -qsxF "$CARGO_CONFIG_HEADER" "$CARGO_CONFIG" && ! grep -qF "$ROCKSDB_LIB_DIR" "$CARGO_CONFIG"; then
            rm "$CARGO_CONFIG"
        fi
        return
    fi

    if [[ -e $CARGO_CONFIG && $(head -n 1 "$CARGO_CONFIG") != "$CARGO_CONFIG_HEADER" ]]; then
        grep -q ROCKSDB_LIB_DIR "$CARGO_CONFIG" && return
        die "$CARGO_CONFIG is your own: move it away, or set ROCKSDB_LIB_DIR in its [env] table"
    fi

    # The binding does not check the library's version. Its own ends in the one that it expects.
    local version
    version=$(sed -n '/^name = "librocksdb-sys"$/{n;s/.*+\(.*\)"/\1/p}' Cargo.lock)
    [[ -n $version ]] || die "cannot find the version of RocksDB in Cargo.lock"

    local prebuilt=$CACHE/rocksdb-$version/lib compiled=$CACHE/rocksdb-$version-compiled/lib
    if [[ -e $compiled/librocksdb.a ]] && ! conda_has rocksdb "$version"; then
        write_cargo_config "$compiled"
    elif conda_install rocksdb "$version"; then
        write_cargo_config "$prebuilt"
    else
        compile_rocksdb "$compiled"
        write_cargo_config "$compiled"
    fi
}

# Usage: compile_rocksdb DIRECTORY
# Runs the binding's own release build, so that the flags and the codecs match it.
compile_rocksdb() {
    local directory=$1 build=$1/../build archive
    say "compiling RocksDB into $directory, once for all profiles:" \
        "this takes about 20 minutes on 2 cores"
    mkdir -p "$directory"
    ROCKSDB_COMPILE=1 cargo build --release --package librocksdb-sys --target-dir "$build"
    archive=$(find "$build" -name librocksdb.a -print -quit)
    [[ -n $archive ]] || die "the build left no librocksdb.a in $build"
    mv "$archive" "$directory/"
    rm -rf "$build"
}

# Usage: write_cargo_config DIRECTORY
# Linked statically, RocksDB calls its own functions and finds its thread-local counters directly.
write_cargo_config() {
    local directory=${1//\\/\\\\} config
    config=$(
        echo "$CARGO_CONFIG_HEADER"
        echo "[env]"
        echo "ROCKSDB_LIB_DIR = \"${directory//\"/\\\"}\""
        echo 'ROCKSDB_STATIC = "1"'
    )
    if [[ ! -e $CARGO_CONFIG || $(<"$CARGO_CONFIG") != "$config" ]]; then
        say "writing $CARGO_CONFIG, which points cargo at the RocksDB in $1"
        mkdir -p "$(dirname "$CARGO_CONFIG")"
        echo "$config" >"$CARGO_CONFIG"
    fi
}
