//! Tests of the `wakeline` program as its users meet it: real processes, on loopback ports, in
//! temporary directories.
//!
//! Each test tells one story, and waits for conditions, never for a guessed time. A test that fails
//! prints the logs of its processes. Some need PostgreSQL 18 or a browser, so `cargo test`
//! lists them as ignored and `tests/run` runs them.

mod applications;
mod archive;
mod archive_url;
mod authentication;
mod backup;
mod bad_input;
mod basebackup_command;
mod cluster_command;
mod compatibility;
mod conflicts;
mod controls;
mod copies;
mod copy;
mod damage;
mod date_style;
mod early_sending;
mod elections;
mod endurance;
mod extended;
mod failover_slots;
mod feedback;
mod fenced;
mod full_disk;
mod generated;
mod generated_plans;
mod history;
mod http;
mod kills;
mod layers;
mod limits;
mod metrics;
mod panics;
mod partitions;
mod plugins;
mod postgresql_subscriber;
mod privileges;
mod promotion;
mod protocol;
mod quickstart;
mod readme;
mod recovery;
mod rejoin;
mod relay;
mod retention;
mod s3;
mod schema;
mod sessions;
mod settings;
mod shared_threads;
mod slot_command;
mod snapshots;
mod sql_command;
mod sql_shell;
mod stalled_clients;
mod status_command;
mod status_page;
mod stock_tools;
mod store;
mod stream_command;
mod stream_events;
mod stream_file;
mod stream_post;
mod stream_snapshot;
mod subscriptions;
mod supervisor;
mod support;
mod switchover;
mod synchronous;
mod timelines;
mod two_phase;
mod waldump;
