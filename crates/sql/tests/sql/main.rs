//! The SQL layer against a real engine in a temporary directory.

mod concurrency;
mod harness;
mod keys;
mod limits;
mod oracle;
mod roles;
mod scripts;
mod templates;
