"""Prints a table's rows and then every change to it, with no gap or overlap between the two.

    pip install psycopg2-binary
    python examples/psycopg2_consumer.py 'host=localhost user=postgres' orders

Run it again and it goes on from its slot, where the last changes may come a second time.
"""

import json
import sys
from contextlib import closing

import psycopg2
from psycopg2 import errors, sql
from psycopg2.extras import LogicalReplicationConnection, ReplicationCursor, ReplicationMessage

SLOT = "printer"


def copy(conninfo: str, table: str, snapshot: str) -> None:
    with closing(psycopg2.connect(conninfo)) as reader:
        reader.set_session(isolation_level="REPEATABLE READ", readonly=True)
        reader.cursor().execute("SET TRANSACTION SNAPSHOT %s", [snapshot])
        rows = reader.cursor("rows")
        rows.execute(sql.SQL("SELECT * FROM {}").format(sql.Identifier("public", table)))
        for row in rows:
            print("read", list(row), flush=True)


def begin(conninfo: str, table: str, stream: ReplicationCursor) -> None:
    """Makes the slot and copies the table, unless an earlier run has."""
    try:
        stream.create_replication_slot(SLOT, output_plugin="wal2json")
    except errors.DuplicateObject:
        return
    try:
        # The snapshot can be imported only until `stream` sends its next command.
        [(_, _, snapshot, _)] = stream.fetchall()
        copy(conninfo, table, snapshot)
    except BaseException:
        stream.drop_replication_slot(SLOT)
        raise


def handle(message: ReplicationMessage) -> None:
    change = json.loads(message.payload)
    if change["action"] == "C":
        message.cursor.send_feedback(flush_lsn=message.data_start, force=True)
    elif change["action"] != "B":
        fields = change.get("columns") or change.get("identity", [])
        print(change["action"], [field["value"] for field in fields], flush=True)


def main(conninfo: str, table: str) -> None:
    connection = psycopg2.connect(conninfo, connection_factory=LogicalReplicationConnection)
    stream = connection.cursor()
    begin(conninfo, table, stream)
    literal = "".join(f"\\{each}" if each in " ',.*\\" else each for each in table)
    options = {"format-version": "2", "add-tables": f"public.{literal}"}
    stream.start_replication(SLOT, decode=True, options=options)
    stream.consume_stream(handle)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
