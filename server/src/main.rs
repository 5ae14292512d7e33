//! The `thermocline` binary.

use std::process::ExitCode;

use thermocline::settings::{Invocation, USAGE, from_command_line};

/// RocksDB allocates through it too, so one allocator accounts for, and gives back, all memory.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// With one arena, any thread can reuse what another has freed. Free pages stay for the next
/// checkpoint, unless the governor needs them. Blocks of 2 MB and more, which seldom fit where another
/// was, have a second arena. No block gets a page of padding. Each thread caches only a few large allocations.
#[expect(unsafe_code, reason = "jemalloc reads its options from this symbol")]
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &u8 = &b"narenas:1,background_thread:true,dirty_decay_ms:10000,\
    muzzy_decay_ms:0,tcache_max:8192,tcache_ncached_max:1-512:64|513-3072:20|3073-8192:4,\
    oversize_threshold:2097152,cache_oblivious:false,thp:always\0"[0];

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("thermocline: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> anyhow::Result<()> {
    let mut args = std::env::args_os().skip(1).peekable();
    if args.next_if(|arg| arg == "help").is_some() {
        let tool = args.next().and_then(|name| thermocline::tools::find(&name));
        print!("{}", tool.map_or(USAGE, |tool| tool.usage));
        return Ok(());
    }
    if let Some(tool) = args.peek().and_then(|name| thermocline::tools::find(name)) {
        return tool.run(args.skip(1));
    }
    match from_command_line(args)? {
        Invocation::Serve(settings) => thermocline::serve(*settings)?,
        Invocation::Help => print!("{USAGE}"),
        Invocation::Version => println!("Thermocline {}", thermocline::VERSION),
    }
    Ok(())
}
