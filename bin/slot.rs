//! `wakeline slot`: replication slots, without the SQL.

use std::io;

use clap::{ArgAction, Args, Subcommand};
use wakeline_pgclient::{Connection, Row, first_value};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn, Result, SqlState, Timestamp};
use wakeline_value::quote_literal;

use crate::connect::connect;
use crate::failure::{Failure, Outcome, note, say};
use crate::sql::{Layout, Table, text_column};
use crate::target::{Target, in_any_database};
use crate::{moment, signals};

/// Lists the slots. On a standby, the retained size is measured to the end of the received log.
const SLOTS: &str = "\
    SELECT slot_name,
        CASE WHEN failover THEN 'failover' WHEN temporary THEN 'temporary'
            WHEN slot_type = 'logical' THEN 'local' ELSE 'physical' END,
        database, plugin, CASE WHEN active THEN 'yes' ELSE 'no' END,
        restart_lsn, confirmed_flush_lsn,
        pg_size_pretty(pg_wal_lsn_diff(CASE WHEN pg_is_in_recovery()
            THEN pg_last_wal_receive_lsn() ELSE pg_current_wal_lsn() END, restart_lsn)),
        coalesce('invalid: ' || invalidation_reason, wal_status)
    FROM pg_replication_slots ORDER BY 1";
const HEADINGS: [&str; 9] =
    ["name", "kind", "database", "plugin", "active", "restart", "confirmed", "retains", "status"];

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline slot list -p 5433
  wakeline slot create audit -d 'host=localhost port=5433 dbname=shop' --plugin wal2json
  wakeline slot advance audit -p 5433 --to 0/10004F8
  wakeline slot rewind audit -p 5433 --to '2 hours ago'
  wakeline slot drop audit -p 5433

A slot keeps the log until its reader has read it, so drop one that has no reader any more."
)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print help
    #[arg(long, action = ArgAction::Help, global = true)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

#[derive(Subcommand)]
enum Action {
    /// Show the slots, and how much log each retains
    #[command(after_help = "Example:\n  wakeline slot list -p 5433")]
    List {
        /// Print only the rows, with | between the columns
        #[arg(long)]
        plain: bool,
    },
    /// Make a slot, by default a logical one that survives a failover
    #[command(after_help = "\
Examples:
  wakeline slot create audit -p 5433 -d shop
  wakeline slot create archiver -p 5433 --physical")]
    Create(Creation),
    /// Drop a slot, and free the log that it retains
    #[command(after_help = "Example:\n  wakeline slot drop audit -p 5433 --wait")]
    Drop {
        /// The slot's name
        name: String,
        /// If it is in use, wait until it is not
        #[arg(long)]
        wait: bool,
        /// Succeed if there is no such slot
        #[arg(long)]
        if_exists: bool,
    },
    /// Move a slot forward. Its reader never gets what is skipped
    #[command(after_help = "Example:\n  wakeline slot advance audit -p 5433 --to end")]
    Advance {
        /// The slot's name
        name: String,
        /// A position such as 0/10004F8, or "end" for the end of the log
        #[arg(long, value_name = "LSN", value_parser = parse_target)]
        to: Lsn,
    },
    /// Move an idle slot back into history, so that its reader gets those changes again
    #[command(after_help = "\
Examples:
  wakeline slot rewind audit -p 5433 --to '2 hours ago'
  wakeline slot rewind audit -p 5433 --to '2030-12-31 23:59:59+00'

The server keeps history if history_retention or archive_url is set. A reader that stores a
position of its own must forget it, or it will skip ahead again.")]
    Rewind {
        /// The slot's name
        name: String,
        /// A time, or a position such as 0/10004F8
        #[arg(long, value_name = "TIME", value_parser = parse_past)]
        to: Past,
    },
}

#[derive(Clone, Copy)]
enum Past {
    Time(Timestamp),
    Position(Lsn),
}

#[derive(Args)]
struct Creation {
    /// Up to 63 lower-case letters, digits and underscores
    name: String,
    /// pgoutput, wal2json or test_decoding. `wakeline stream` reads a slot of any plugin
    #[arg(short = 'P', long, default_value = "pgoutput")]
    plugin: String,
    /// Keep it on this node alone, where a failover does not move it
    #[arg(long)]
    local: bool,
    /// Send prepared transactions when they are prepared
    #[arg(long)]
    two_phase: bool,
    /// Make a slot for a standby or pg_receivewal. It keeps the log from now on
    #[arg(long, conflicts_with_all = ["plugin", "local", "two_phase"])]
    physical: bool,
    /// Succeed if a slot of this name and type exists
    #[arg(long)]
    if_not_exists: bool,
}

pub fn run(Arguments { action, target, .. }: Arguments) -> Outcome {
    let hosts = target.resolve("wakeline slot").map_err(Failure::Usage)?;
    let hosts = match &action {
        Action::Create(creation) if !creation.physical => hosts,
        _ => in_any_database(hosts)?,
    };
    match action {
        Action::List { plain } => list(&hosts, plain),
        Action::Create(creation) => create(&hosts, creation),
        Action::Drop { name, wait, if_exists } => drop_slot(hosts, &name, wait, if_exists),
        Action::Advance { name, to } => advance(&hosts, &name, to),
        Action::Rewind { name, to } => rewind(&hosts, &name, to),
    }
}

fn list(hosts: &ConnInfo, plain: bool) -> Outcome {
    let slots = connect(hosts)?.query(SLOTS)?;
    let layout = Layout { aligned: !plain, headings: !plain };
    let print = |out: &mut io::StdoutLock<'_>| {
        let mut table = Table::begin(HEADINGS.map(text_column).into(), layout, out)?;
        slots.into_iter().try_for_each(|slot| table.add(slot.0, out))?;
        table.end(out)
    };
    print(&mut io::stdout().lock()).map_err(Failure::output)
}

fn create(hosts: &ConnInfo, creation: Creation) -> Outcome {
    let Creation { name, plugin, local, two_phase, physical, if_not_exists } = creation;
    let literal = checked(&name)?;
    let plugin = quote_literal(&plugin);
    let failover = !local;
    let call = match physical {
        true => format!("pg_create_physical_replication_slot({literal}, true)"),
        false => format!(
            "pg_create_logical_replication_slot({literal}, {plugin}, false, {two_phase}, {failover})"
        ),
    };
    match interruptibly(connect(hosts)?, &format!("SELECT lsn FROM {call}"))? {
        Err(error) if if_not_exists && error.code == SqlState::DUPLICATE_OBJECT => {
            let query =
                format!("SELECT slot_type FROM pg_replication_slots WHERE slot_name = {literal}");
            let other = if physical { "logical" } else { "physical" };
            if connect(hosts)?.value(&query)? == other {
                return Err(error.detail(format!("It is a {other} slot.")).into());
            }
            say(format_args!("The slot {name} exists already."))
        }
        rows => say(format_args!("Created the slot {name} at {}.", first_value(rows?))),
    }
}

fn drop_slot(mut hosts: ConnInfo, name: &str, wait: bool, if_exists: bool) -> Outcome {
    let mut command = format!("SELECT pg_drop_replication_slot({})", checked(name)?);
    if wait {
        // Only the replication protocol can wait.
        hosts.set("replication", "database")?;
        command = format!("DROP_REPLICATION_SLOT \"{name}\" WAIT");
    }
    match interruptibly(connect(&hosts)?, &command)? {
        Ok(_) => say(format_args!("Dropped the slot {name}.")),
        Err(error) if if_exists && error.code == SqlState::UNDEFINED_OBJECT => {
            say(format_args!("There is no slot {name}."))
        }
        Err(error) if error.code == SqlState::OBJECT_IN_USE => {
            Err(error.hint("Stop its reader, or add --wait.").into())
        }
        Err(error) => Err(error.into()),
    }
}

/// Connects to the database of the slot whose quoted name is `literal`. A logical slot is moved from
/// there, and the user need not know which that is.
fn connect_for_slot(hosts: &ConnInfo, literal: &str) -> Outcome<Connection> {
    let mut client = connect(hosts)?;
    let query = format!("SELECT database FROM pg_replication_slots WHERE slot_name = {literal}");
    let database = client.value(&query)?;
    if database.is_empty() || database == hosts.database() {
        return Ok(client);
    }
    let mut server = client.server().clone();
    server.set("dbname", &database)?;
    Ok(connect(&server)?)
}

fn advance(hosts: &ConnInfo, name: &str, target: Lsn) -> Outcome {
    let literal = checked(name)?;
    let client = connect_for_slot(hosts, &literal)?;
    let call = format!("SELECT end_lsn FROM pg_replication_slot_advance({literal}, '{target}')");
    say(format_args!("The slot {name} is at {}.", first_value(interruptibly(client, &call)??)))
}

fn rewind(hosts: &ConnInfo, name: &str, target: Past) -> Outcome {
    let literal = checked(name)?;
    let (position, meaning) = match target {
        Past::Position(position) => (format!("'{position}'"), String::new()),
        Past::Time(time) => {
            let time = moment::show(time);
            (format!("wakeline_lsn_at('{time}')"), format!(", before the commits from {time} on"))
        }
    };
    let call = format!("SELECT lsn FROM wakeline_rewind_slot({literal}, {position})");
    match interruptibly(connect_for_slot(hosts, &literal)?, &call)? {
        Err(error) if error.code == SqlState::OBJECT_IN_USE => {
            Err(error.hint("Stop its reader first.").into())
        }
        rows => say(format_args!("The slot {name} is at {}{meaning}.", first_value(rows?))),
    }
}

/// Checks a slot's name, and quotes it. SQL would cut a long name short, and so mean another slot.
fn checked(name: &str) -> Outcome<String> {
    wakeline_slots::SlotName::new(name).map_err(Failure::Usage)?;
    Ok(quote_literal(name))
}

/// Ctrl-C cancels the statement. Merely exiting would leave it waiting, to take effect later.
fn interruptibly(mut client: Connection, statement: &str) -> Outcome<Result<Vec<Row>>> {
    let interrupt = signals::Interrupt::cancelling(client.canceller())?;
    match interrupt.during(|| client.query(statement)) {
        (Err(error), true) => {
            note(format_args!("Interrupted: {}.", error.message));
            Err(Failure::Interrupted)
        }
        (outcome, _) => Ok(outcome),
    }
}

fn parse_target(text: &str) -> std::result::Result<Lsn, Error> {
    if text == "end" { Ok(Lsn::MAX) } else { text.parse() }
}

fn parse_past(text: &str) -> std::result::Result<Past, &'static str> {
    text.parse().map(Past::Position).or_else(|_| moment::parse(text).map(Past::Time))
}
