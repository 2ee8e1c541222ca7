//! Prints the rows that change in a database, and carries on across failovers.
//!
//! ```sh
//! cargo run -p wakeline-client --example print_changes -- 'host=a,b user=postgres' [TOKEN]
//! ```

use wakeline_client::{Change, ConnInfo, Consumer, Options, Step};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let hosts = ConnInfo::parse(&arguments.next().unwrap_or_default())?.with_environment()?;
    let options = Options {
        slot: "print_changes".to_owned(),
        create_slot: true,
        resume: arguments.next().map(|token| token.parse()).transpose()?,
        ..Options::default()
    };

    let mut consumer = Consumer::new(hosts, options);
    while let Some(step) = consumer.next().await? {
        let batch = match step {
            Step::Batch(batch) => batch,
            Step::Retrying(error) => {
                eprintln!("trying again: {error}");
                continue;
            }
        };
        for event in batch.events {
            if let Change::Insert(row) | Change::Update(row) | Change::Delete(row) = event.change {
                println!("{}: {:?} -> {:?}", row.table.name.table, row.old, row.new);
            }
            // A real consumer stores the token together with what it did, and resumes from it.
            if let Some(token) = event.resume {
                println!("resume from {token}");
            }
        }
        consumer.acknowledge(batch.position);
    }
    Ok(consumer.finish().await?)
}
