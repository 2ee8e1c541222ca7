"""Mirrors tables into SQLite, exactly once. Stop it however you like, and run it again.

    pip install grpcio grpcio-tools
    python -m grpc_tools.protoc -I proto --python_out=examples --pyi_out=examples \
        --grpc_python_out=examples proto/wakeline.proto
    python examples/grpc_consumer.py localhost:5432 mirror.db orders customers

Each row is kept as JSON under its table's id and its primary key, which every table must have.
"""

import json
import sqlite3
import sys
from queue import SimpleQueue

import grpc
import wakeline_pb2 as pb
from wakeline_pb2_grpc import ChangesStub

CLIENT = pb.Client(user="postgres", application_name="mirror")
DATABASE, SLOT = "postgres", "mirror"


def as_json(table: pb.Table, row: pb.Row, only_key: bool = False) -> str:
    fields: dict[str, object] = {}
    for column, value in zip(table.columns, row.values, strict=True):
        if column.name in table.primary_key or not only_key:
            kind = value.WhichOneof("kind")
            fields[column.name] = getattr(value, kind) if kind else None
    return json.dumps(fields, default=bytes.hex)


def apply(db: sqlite3.Connection, table: pb.Table, change: pb.RowChange) -> None:
    if not table.primary_key:
        sys.exit(f"{table.name} has no primary key")
    if change.HasField("old"):
        key = as_json(table, change.old, only_key=True)
        db.execute("DELETE FROM rows WHERE table_id = ? AND key = ?", (table.id, key))
    if change.HasField("new"):
        key, row = as_json(table, change.new, only_key=True), as_json(table, change.new)
        db.execute("REPLACE INTO rows VALUES (?, ?, ?)", (table.id, key, row))


def mirror(service: ChangesStub, db: sqlite3.Connection, names: list[str]) -> None:
    start = pb.StartChanges(client=CLIENT, database=DATABASE, slot=SLOT, tables=names)
    if saved := db.execute("SELECT token FROM progress").fetchone():
        start.resume.ParseFromString(saved[0])
    else:
        start.snapshot = True
        request = pb.CreateSlotRequest(client=CLIENT, database=DATABASE, slot=SLOT, tables=names)
        try:
            service.CreateSlot(request)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise

    requests: SimpleQueue[pb.ChangesRequest] = SimpleQueue()
    requests.put(pb.ChangesRequest(start=start))
    tables: dict[int, pb.Table] = {}
    in_transaction, durable = False, 0
    for response in service.StreamChanges(iter(requests.get, None)):
        for event in response.events:
            match kind := event.WhichOneof("event"):
                case "table":
                    tables[event.table.id] = event.table
                case "read" | "insert" | "update" | "delete":
                    change = getattr(event, kind)
                    apply(db, tables[change.table_id], change)
                case "truncate":
                    for table_id in event.truncate.table_ids:
                        db.execute("DELETE FROM rows WHERE table_id = ?", (table_id,))
                case "begin" | "commit":
                    in_transaction = kind == "begin"
                case "warning":
                    print(event.warning, file=sys.stderr)
            # The token is committed with the rows before it, and only then acknowledged.
            token = getattr(getattr(event, kind or ""), "resume", None)
            if token and token.position and not in_transaction:
                db.execute("REPLACE INTO progress VALUES (1, ?)", (token.SerializeToString(),))
                db.commit()
                durable = event.position
        requests.put(pb.ChangesRequest(acknowledge=durable))


def main(address: str, path: str, *names: str) -> None:
    db = sqlite3.connect(path)
    db.execute("CREATE TABLE IF NOT EXISTS rows (table_id, key, row, PRIMARY KEY (table_id, key))")
    db.execute("CREATE TABLE IF NOT EXISTS progress (id PRIMARY KEY, token)")
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", 1 << 30)]) as channel:
        try:
            mirror(ChangesStub(channel), db, list(names))
        except grpc.RpcError as error:
            sys.exit(error.details())


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
