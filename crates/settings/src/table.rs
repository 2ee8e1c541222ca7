//! Every setting. Adding one is adding one entry:
//!
//! ```text
//! /// What it means. This is also shown in `pg_settings` and the sample file.
//! field [as "Name"]: Type = default, Context [+ REPORTED], kind;
//! ```

use std::collections::BTreeMap;
use std::time::Duration;

use wakeline_types::SERVER_VERSION;
use wakeline_value::{ByteaForm, DateStyle, Forms, IntervalForm, TextEncoding, Zone};

use crate::archive::{self, ArchiveMode, TargetAction};
use crate::kind::{Choice, Dates, EncodingName, Kind, Only, Switch, Text};
use crate::quantity::Unit::{Bytes, Count, Kilobytes, Megabytes, Milliseconds, Seconds};
use crate::quantity::{MAX, Number, Optional};
use crate::{
    Context, Definition, Isolation, MessageLevel, ReplicationRole, SynchronousCommit, WalLevel,
    text,
};

const REPORTED: bool = true;
const CONNECTIONS_MAX: i64 = 262_143;

/// Its first argument, so that an optional one can be followed by its default.
macro_rules! first {
    ($first:expr $(, $other:expr)?) => {
        $first
    };
}

macro_rules! settings {
    ($(
        $(#[doc = $line:literal])+
        $field:ident $(as $name:literal)?: $type:ty =
            $default:expr, $context:ident $(+ $reported:ident)?, $kind:expr;
    )*) => {
        /// A value for every setting. Sizes are in bytes.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Settings {
            $($(#[doc = $line])+ pub $field: $type,)*
            /// The values of dotted names, which belong to applications.
            pub custom: BTreeMap<String, String>,
            /// The values given to PostgreSQL's tuning, which are only kept to be shown.
            pub tuning: BTreeMap<&'static str, String>,
        }

        impl Default for Settings {
            fn default() -> Settings {
                Settings {
                    $($field: $kind.parse(stringify!($field), $default).expect("a valid default"),)*
                    custom: BTreeMap::new(),
                    tuning: BTreeMap::new(),
                }
            }
        }

        pub(crate) static TABLE: &[Definition] = &[$(Definition {
            name: first!($($name,)? stringify!($field)),
            context: Context::$context,
            reported: first!($($reported,)? false),
            default: $default,
            documentation: &[$($line),+],
            shape: || Kind::<$type>::shape(&$kind),
            parse_into: |to, name, text| $kind.parse(name, text).map(|value| to.$field = value),
            copy: |from, to| to.$field.clone_from(&from.$field),
            show: |settings| $kind.show(&settings.$field),
            show_bare: |settings| $kind.show_bare(&settings.$field),
        }),*];
    };
}

settings! {
    // Connections

    /// The TCP port, for the PostgreSQL protocol, gRPC and HTTP.
    port: u16 = "5432", Start, Number(Count, 1..=65_535);
    /// The names and addresses to listen on, separated by commas, or `*` for all.
    listen_addresses: String = "localhost", Start, Text(text::listen_addresses);
    /// Where the other nodes reach this one, as `host` or `host:port`. By default, at the address
    /// that its connections come from, and on `port`.
    advertised_address: String = "", Reload, Text(crate::advertised::check);
    /// The most SQL sessions at one time.
    max_connections: usize = "1000", Start, Number(Count, 1..=CONNECTIONS_MAX);
    /// How many of those are kept for superusers.
    superuser_reserved_connections: usize = "3", Start, Number(Count, 0..=CONNECTIONS_MAX);
    /// The file that says who may connect, and how. Paths are relative to the data directory.
    hba_file: String = "pg_hba.conf", Start, Text(text::any);
    /// Whether connections may use TLS.
    ssl: bool = "off", Reload, Switch;
    /// The server's certificate, followed by any intermediate ones, in PEM form.
    ssl_cert_file: String = "server.crt", Reload, Text(text::any);
    /// Its private key, in PEM form and without a passphrase.
    ssl_key_file: String = "server.key", Reload, Text(text::any);
    /// The oldest version of TLS that is accepted: `TLSv1.2` or `TLSv1.3`.
    ssl_min_protocol_version: String = "TLSv1.2", Reload, Text(text::tls_version);
    /// How long a new connection may take to authenticate.
    authentication_timeout: Duration = "1min", Reload, Number(Seconds, 1..=600);
    /// How long a connection may be silent before TCP probes it. 0 is the system's default.
    tcp_keepalives_idle: Option<Duration> = "0", User, Optional(Seconds, 0..=MAX);
    /// The time between those probes. 0 is the system's default.
    tcp_keepalives_interval: Option<Duration> = "0", User, Optional(Seconds, 0..=MAX);
    /// How many probes may go unanswered before the connection is ended. 0 is the system's default.
    tcp_keepalives_count: Option<u32> = "0", User, Optional(Count, 0..=MAX);
    /// How long sent data may go unacknowledged before the connection is ended. 0 is the system's
    /// default.
    tcp_user_timeout: Option<Duration> = "0", User, Optional(Milliseconds, 0..=MAX);
    /// The names by which HTTP clients that give no password may call this server, besides
    /// `localhost` and its addresses, separated by commas.
    http_host_names: String = "", Reload, Text(text::host_names);
    /// This node's name. A standby gives it to its upstream if `primary_conninfo` has no
    /// `application_name`.
    cluster_name: String = "", Start, Text(text::label);
    /// The least important messages that the server logs.
    log_min_messages: MessageLevel = "warning", Reload, Choice;
    /// The server logs each statement that takes this long, with its text.
    log_min_duration_statement: Option<Duration> = "-1", Superuser, Optional(Milliseconds, -1..=MAX);
    /// The form of the server's log on standard error: text (`stderr`) or JSON lines (`jsonlog`).
    log_destination: String = "stderr", Reload, Text(text::log_destination);

    // The log, checkpoints and clean-up

    /// Whether the log may be decoded (`logical`) or only replayed (`replica`).
    wal_level: WalLevel = "logical", Start, Choice;
    /// The memory that open transactions' writes, unfolded commits, queries and the store's cache share.
    memory_budget: u64 = "256MB", Start, Number(Megabytes, 16..=MAX);
    /// A checkpoint starts when half this much log has been written since the last.
    max_wal_size: u64 = "1GB", Reload, Number(Megabytes, 2..=MAX);
    /// The longest time between checkpoints, when there is something to save.
    checkpoint_timeout: Duration = "5min", Reload, Number(Seconds, 1..=86_400);
    /// Whether dead row versions are cleaned up without `VACUUM`.
    autovacuum: bool = "on", Reload, Switch;
    /// The time between automatic clean-ups.
    autovacuum_naptime: Duration = "1min", Reload, Number(Seconds, 1..=MAX / 1000);

    // Senders and slots

    /// The most replication connections at one time.
    max_wal_senders: usize = "1000", Start, Number(Count, 0..=CONNECTIONS_MAX);
    /// The most transactions that may be prepared at once.
    max_prepared_transactions: usize = "1000", Start, Number(Count, 0..=CONNECTIONS_MAX);
    /// The most replication slots.
    max_replication_slots: usize = "1000", Start, Number(Count, 0..=CONNECTIONS_MAX);
    /// How long a standby or consumer may be silent before it is disconnected. 0 waits for ever.
    wal_sender_timeout: Option<Duration> = "1min", User, Optional(Milliseconds, 0..=MAX);
    /// How much past log to keep for standbys that have no slot.
    wal_keep_size: u64 = "0", Reload, Number(Megabytes, 0..=MAX);
    /// How much log a slot may retain before it is invalidated. -1 sets no limit.
    max_slot_wal_keep_size: Option<u64> = "-1", Reload, Optional(Megabytes, -1..=MAX);
    /// How long a slot may go unused before it is invalidated. 0 sets no limit.
    idle_replication_slot_timeout: Option<Duration> = "0", Reload, Optional(Seconds, 0..=MAX);
    /// How long an unused slot keeps the rows of an unfinished snapshot. 0 sets no limit.
    idle_snapshot_timeout: Option<Duration> = "1h", Reload, Optional(Seconds, 0..=MAX);
    /// When the log's file system has less free space than this, or than a tenth of its size if
    /// that is less, the slot furthest behind is invalidated. 0 lets slots fill the disk.
    slot_disk_reserve: Option<u64> = "1GB", Reload, Optional(Megabytes, 0..=MAX);
    /// How long the log and the catalog stay on every node's disk, so that a slot can be rewound. 0 keeps
    /// no history. -1 keeps a day of it on a relay, and none elsewhere.
    history_retention: Option<Duration> = "-1", Reload, Optional(Seconds, -1..=MAX);

    /// Whether a lasting logical slot made on a primary is a failover slot, unless it says.
    default_slot_failover: bool = "on", User, Switch;
    /// The standbys that commits and consumers wait for: a list of application names, or
    /// `FIRST n (...)`, or `ANY n (...)`.
    synchronous_standby_names: String = "", Reload, Text(crate::standbys::check_names);
    /// The physical slots whose standbys must have a commit before a failover slot sends it.
    synchronized_standby_slots: String = "", Reload, Text(crate::standbys::check_slots);

    // Standbys

    /// The connection string of the node that a standby follows.
    primary_conninfo: String = "", Reload, Text(text::connection_string);
    /// The physical slot that a standby uses on that node.
    primary_slot_name: String = "", Reload, Text(text::slot_name);
    /// Whether a standby asks its upstream to keep the row versions that its queries and slots
    /// need.
    hot_standby_feedback: bool = "on", Reload, Switch;
    /// How long a standby delays its clean-up for a conflicting query or slot, before it cancels
    /// the query or invalidates the slot. -1 waits for ever. Replay goes on meanwhile.
    max_standby_streaming_delay: Option<Duration> = "30s", Reload, Optional(Milliseconds, -1..=MAX);
    /// How old a commit must be before a standby replays it.
    recovery_min_apply_delay: Duration = "0", Reload, Number(Milliseconds, 0..=MAX);
    /// How long a member of a group waits for its primary before it stands for election. The wait is
    /// between this and twice this. Give every member the same value.
    election_timeout: Duration = "500ms", Reload, Number(Milliseconds, 50..=600_000);
    /// How long the upstream may be silent before a standby reconnects. 0 waits for ever.
    wal_receiver_timeout: Option<Duration> = "1min", Reload, Optional(Milliseconds, 0..=MAX);
    /// The longest time between a standby's reports to its upstream. 0 reports only changes.
    wal_receiver_status_interval: Option<Duration> =
        "10s", Reload, Optional(Seconds, 0..=MAX / 1000);
    /// The longest pause between a standby's attempts to connect. The first pauses are shorter.
    wal_retrieve_retry_interval: Duration = "5s", Reload, Number(Milliseconds, 1..=MAX);

    // Subscriptions

    /// The most tables that one subscription copies at one time.
    max_sync_workers_per_subscription: usize = "4", Reload, Number(Count, 0..=1024);

    // The archive and point-in-time recovery

    /// Where the primary keeps the log and base backups: `file:///DIRECTORY` or `s3://BUCKET/FOLDER`.
    archive_url: String = "", Reload, Text(crate::archive_url::check);
    /// How far back that archive must reach. It also keeps what a slot or its newest backup needs.
    archive_retention: Duration = "7d", Reload, Number(Seconds, 1..=MAX);
    /// Whether `archive_command` runs: on a primary (`on`), or on a standby too (`always`).
    archive_mode: ArchiveMode = "off", Start, Choice;
    /// The shell command that archives the file at `%p` under the name `%f`.
    archive_command: String = "", Reload, Text(archive::check_archive_command);
    /// How long a commit may wait for its segment to fill and be archived. 0 sets no limit, except
    /// that `archive_url` always has one of 20 s.
    archive_timeout: Option<Duration> = "0", Reload, Optional(Seconds, 0..=MAX / 2);
    /// The shell command that copies the archive's file `%f` to `%p`.
    restore_command: String = "", Reload, Text(archive::check_restore_command);
    /// The shell command that a standby runs after a checkpoint. It needs no file before `%r`.
    archive_cleanup_command: String = "", Reload, Text(archive::check_cleanup_command);
    /// The shell command that runs after a promotion.
    recovery_end_command: String = "", Reload, Text(archive::check_cleanup_command);
    /// With `immediate`, recovery stops as soon as the data is consistent.
    recovery_target: String = "", Start, Text(archive::check_immediate);
    /// The position in the log at which recovery stops.
    recovery_target_lsn: String = "", Start, Text(archive::check_position);
    /// The time after which recovery replays no commit.
    recovery_target_time: String = "", Start, Text(archive::check_time);
    /// The transaction at whose commit recovery stops.
    recovery_target_xid: String = "", Start, Text(archive::check_xid);
    /// The restore point at which recovery stops.
    recovery_target_name: String = "", Start, Text(archive::check_name);
    /// Whether a commit exactly at the target position, time or transaction is replayed.
    recovery_target_inclusive: bool = "on", Start, Switch;
    /// The timeline that recovery follows: `latest`, `current` or a number.
    recovery_target_timeline: String = "latest", Start, Text(archive::check_timeline);
    /// What the server does at the recovery target.
    recovery_target_action: TargetAction = "pause", Start, Choice;

    // Sessions

    /// The client's name, as views and `wakeline status` show it.
    application_name: String = "", User + REPORTED, Text(text::label);
    /// The encoding of the client's text: `UTF8`, a single-byte one, or `SQL_ASCII` for no
    /// conversion.
    client_encoding: TextEncoding = "UTF8", User + REPORTED, EncodingName;
    /// The time zone in which timestamps are read and shown.
    time_zone as "TimeZone": String = "UTC", User + REPORTED, Text(text::time_zone);
    /// The schemas in which a name without a schema is looked for.
    search_path: String = "\"$user\", public", User + REPORTED, Text(text::identifier_list);
    /// How long a statement may run. 0 sets no limit.
    statement_timeout: Option<Duration> = "0", User, Optional(Milliseconds, 0..=MAX);
    /// How long a statement may wait for one lock. 0 sets no limit.
    lock_timeout: Option<Duration> = "0", User, Optional(Milliseconds, 0..=MAX);
    /// How long a transaction may last before its connection is ended. 0 sets no limit.
    transaction_timeout: Option<Duration> = "0", User, Optional(Milliseconds, 0..=MAX);
    /// How long a client may be idle in a transaction before its connection is ended. 0 sets no
    /// limit.
    idle_in_transaction_session_timeout: Option<Duration> =
        "0", User, Optional(Milliseconds, 0..=MAX);
    /// How long a client may be idle outside a transaction before its connection is ended. 0 sets
    /// no limit.
    idle_session_timeout: Option<Duration> = "0", User, Optional(Milliseconds, 0..=MAX);
    /// The format of intervals.
    interval_style as "IntervalStyle": IntervalForm = "postgres", User + REPORTED, Choice;
    /// The format of `bytea` values.
    bytea_output: ByteaForm = "hex", User, Choice;
    /// Above 0, a float prints its shortest exact form. Otherwise it is rounded to 15 digits (6 for `real`) plus this.
    extra_float_digits: i32 = "1", User, Number(Count, -15..=3);
    /// The memory that one sort, hash table or the like may use before it spills to disk.
    work_mem: u64 = "64MB", User, Number(Kilobytes, 64..=MAX);
    /// What a commit waits for. With `off`, a crash can lose the last commits.
    synchronous_commit: SynchronousCommit = "on", User, Choice;
    /// The isolation level of each new transaction.
    default_transaction_isolation: Isolation = "read committed", User, Choice;
    /// Whether each new transaction is read-only.
    default_transaction_read_only: bool = "off", User + REPORTED, Switch;
    /// The least important messages that the client is sent.
    client_min_messages: MessageLevel = "notice", User, Choice;

    // Settings that clients and tools send, of which we support one value or which change nothing

    /// How passwords are stored. Only the default is supported.
    password_encryption: String = "scram-sha-256", User, Only(Text(text::any), "scram-sha-256");
    /// How often a new password is hashed. Only the default is supported.
    scram_iterations: i32 = "4096", User + REPORTED, Only(Number(Count, 1..=MAX), "4096");
    /// How dates are written (ISO, SQL, Postgres or German), and the order in which their numbers are read (MDY, DMY or YMD).
    date_style as "DateStyle": DateStyle = "ISO, MDY", User + REPORTED, Dates;
    /// Backslashes in string literals are ordinary characters. Only the default is supported.
    standard_conforming_strings: bool = "on", User + REPORTED, Only(Switch, "on");
    /// With `replica`, the session's writes neither check foreign keys nor act on them.
    session_replication_role: ReplicationRole = "origin", Superuser, Choice;
    /// Changes nothing, as there are no row security policies.
    row_security: bool = "on", User, Switch;
    /// Changes nothing, as every scan begins at the table's beginning.
    synchronize_seqscans: bool = "on", User, Switch;
    /// A standby answers queries. Only the default is supported.
    hot_standby: bool = "on", Start, Only(Switch, "on");
    /// Writes are forced to disk. Only the default is supported.
    fsync: bool = "on", Reload, Only(Switch, "on");
    /// Changes nothing, as failover slots are in the log, and so on every standby already.
    sync_replication_slots: bool = "off", Reload, Switch;
    /// Where to make Unix-domain sockets. Only the default, nowhere, is supported.
    unix_socket_directories: String = "", Start, Only(Text(text::any), "");

    // Facts

    /// The PostgreSQL release whose behaviour the server follows, and its own release.
    server_version: String = SERVER_VERSION, Internal + REPORTED, Text(text::any);
    /// That PostgreSQL release, as a number.
    server_version_num: i32 = "180000", Internal, Number(Count, 0..=MAX);
    /// The character set of stored text.
    server_encoding: String = "UTF8", Internal + REPORTED, Text(text::any);
    /// Timestamps are whole microseconds.
    integer_datetimes: bool = "on", Internal + REPORTED, Switch;
    /// The most columns in an index.
    max_index_keys: usize = "32", Internal, Number(Count, 32..=32);
    /// The longest name of a table, column or slot, in bytes.
    max_identifier_length: usize = "63", Internal, Number(Count, 63..=63);
    /// Where this node's files are.
    data_directory: String = "", Internal, Text(text::any);
    /// The permissions of the data directory, in octal.
    data_directory_mode: String = "0700", Internal, Text(text::any);
    /// The size of each log file, chosen by `wakeline init`.
    wal_segment_size: u64 = "16MB", Internal, Number(Bytes, 1 << 20..=1 << 30);
    /// Whether this node is a standby.
    in_hot_standby: bool = "off", Internal + REPORTED, Switch;
    /// Whether the session's user is a superuser.
    is_superuser: bool = "on", Internal + REPORTED, Switch;
    /// The role that `SET ROLE` chose.
    role: String = "none", Internal, Text(text::any);
    /// The session's user.
    session_authorization: String = "", Internal + REPORTED, Text(text::any);
}

impl Settings {
    /// The zone that `time_zone` names, which may be a POSIX rule rather than a place.
    pub fn zone(&self) -> Zone {
        Zone::named(&self.time_zone).unwrap_or_else(Zone::utc)
    }

    pub fn forms(&self) -> Forms {
        let float_digits_dropped = u32::try_from(-self.extra_float_digits).ok();
        Forms { bytea: self.bytea_output, interval: self.interval_style, float_digits_dropped }
    }

    /// The names in `search_path`, without their quotes.
    pub fn search_schemas(&self) -> Vec<String> {
        text::split_identifiers(&self.search_path).unwrap_or_default()
    }

    /// What `synchronous_standby_names` says, unless it is empty.
    pub fn synchronous_standbys(&self) -> Option<crate::SynchronousStandbys> {
        crate::SynchronousStandbys::parse(&self.synchronous_standby_names)
    }

    /// The names in `synchronized_standby_slots`.
    pub fn synchronized_slots(&self) -> Vec<String> {
        text::split_identifiers(&self.synchronized_standby_slots).unwrap_or_default()
    }

    pub fn logs_json(&self) -> bool {
        self.log_destination == "jsonlog"
    }

    pub fn is_http_host_name(&self, name: &str) -> bool {
        !name.is_empty()
            && self.http_host_names.split(',').any(|known| known.trim().eq_ignore_ascii_case(name))
    }

    /// The names and addresses in `listen_addresses`.
    pub fn listen_hosts(&self) -> impl Iterator<Item = &str> {
        self.listen_addresses.split(',').map(str::trim)
    }
}
