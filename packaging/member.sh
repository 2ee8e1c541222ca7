#!/bin/sh
# Starts the member of compose.yaml whose host is $1. It joins the host $2, or else founds the group.
set -eu

name=$1
flags="-c cluster_name=$name -c advertised_address=$name -c listen_addresses=*"
# The flags are split into words, and their asterisk must not match files.
set -f

if [ $# -gt 1 ]; then
  exec wakeline start $flags --join "host=$2 user=postgres"
fi

# The line in pg_hba.conf is written last, so an interrupted set-up is repeated.
rule="host all,replication all all scram-sha-256"
if ! grep -qsxF "$rule" "$PGDATA/pg_hba.conf"; then
  wakeline start &
  literal=$(printf %s "$PGPASSWORD" | sed "s/'/''/g")
  printf "ALTER ROLE postgres PASSWORD '%s'" "$literal" | wakeline sql -q --wait 60
  kill $!
  wait $!
  echo "$rule" >> "$PGDATA/pg_hba.conf"
fi
exec wakeline start $flags
