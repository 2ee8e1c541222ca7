// The parts of src/report.rs that the page reads.

interface Address { host: string; port: number }
interface Lag { bytes: number; seconds: number | null }

interface Sender {
  kind: "standby" | "log_reader" | "consumer" | "backup";
  name: string;
  address: Address | null;
  state: string;
  sync_state: string;
  slot: string | null;
  lag: Lag | null;
}

interface Slot {
  name: string;
  kind: "physical" | "local" | "failover";
  database: string | null;
  reader: string | null;
  idle_seconds: number | null;
  position: string | null;
  timeline: number | null;
  lag: Lag | null;
  retained_bytes: number;
  invalidation_reason: string | null;
}

interface Group {
  members: { name: string; address: Address; primary: boolean; voter: boolean; healthy: boolean | null }[];
  last_election: { winner: string; timeline: number; cause: string; time: number } | null;
}

interface Relay {
  lag: Lag | null;
  held_bytes: number | null;
  tables: { schema: string; name: string; state: string; reason: string | null }[];
}

interface NodeReport {
  id: string;
  name: string;
  version: string;
  time: number;
  started: number;
  role: "primary" | "standby";
  timeline: number;
  forks: { parent: number; position: string; lossless: boolean; copy: boolean }[];
  log: { oldest: string; applied: string; flushed: string };
  connections: number;
  upstream: { servers: Address[]; streaming: boolean; paused: boolean; lag: Lag } | null;
  group: Group | null;
  history: { oldest: string; oldest_time: number; bytes: number } | null;
  archive: { archived: string; lag: Lag | null; newest_backup_time: number | null; failure: object | null } | null;
  senders: Sender[];
  slots: Slot[];
  subscriptions: { name: string; enabled: boolean; streaming: boolean; relay: Relay | null }[];
  events: { time: number; kind: "conflict" | "invalidation"; text: string }[];
  concerns: { level: "warning" | "note"; holds: ("log" | "clean_up" | "release")[]; problem: string; advice: string }[];
  failover: { loss: "nothing" | "nothing_yet" | "commits" | "no_standby" | "unknown"; summary: string };
}
