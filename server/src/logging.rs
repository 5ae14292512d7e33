//! Logs, through `tracing`.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, fmt, reload};

pub struct Logging {
    level: reload::Handle<LevelFilter, Registry>,
}

impl Logging {
    pub fn start(level: LevelFilter) -> Self {
        let (filter, level) = reload::Layer::new(level);
        tracing_subscriber::registry().with(filter).with(fmt::layer().with_target(false)).init();
        Self { level }
    }

    pub fn set_level(&self, level: LevelFilter) {
        // This fails only if the subscriber is gone, and it is global.
        let _ = self.level.reload(level);
    }
}
