//! Logs, through `tracing`, to standard output or to `logfile`.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, fmt, reload};

use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

pub struct Logging {
    level: reload::Handle<Targets, Registry>,
}

impl Logging {
    pub fn start(settings: &Settings) -> Result<Self> {
        let file = settings.locate(&settings.logfile);
        if let Some(path) = &file {
            append_to(path).with_context(|| format!("cannot open the logfile {path:?}"))?;
            let print = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                print(panic);
                tracing::error!("{panic}");
            }));
        }
        // The log file is opened for each line, as in Redis, so that rotating it needs no signal.
        let writer = move || -> Box<dyn Write> {
            match file.as_deref().map(append_to) {
                Some(Ok(file)) => Box::new(file),
                _ => Box::new(io::stdout()),
            }
        };
        let (filter, level) = reload::Layer::new(own_lines(settings.loglevel));
        let lines = fmt::layer().with_target(false).with_writer(writer);
        let lines = match settings.log_format {
            LogFormat::Text => lines.boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).init();
        Ok(Self { level })
    }

    pub fn set_level(&self, level: LevelFilter) {
        // This fails only if the subscriber has been dropped, which the global one never is.
        let _ = self.level.reload(own_lines(level));
    }
}

/// Leaves out the lines of libraries, which may hold the headers of a request to S3.
pub fn own_lines(level: LevelFilter) -> Targets {
    Targets::new().with_target("thermocline", level)
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}
