# Three members that elect their primary. From the top of the repository:
#
#   WAKELINE_PASSWORD=... docker compose -f packaging/compose.yaml up -d
#
# Clients on this machine connect to
# postgresql://postgres@localhost:5433,localhost:5434,localhost:5435/postgres?target_session_attrs=read-write

name: wakeline

x-member: &member
  build: { context: .., dockerfile: packaging/Dockerfile }
  environment:
    PGPASSWORD: ${WAKELINE_PASSWORD:?Set WAKELINE_PASSWORD to the superuser's password}
  entrypoint: [sh, /member.sh]
  configs: [{ source: member, target: /member.sh }]
  restart: unless-stopped
  stop_grace_period: 10m

configs:
  member: { file: ./member.sh }

services:
  a:
    <<: *member
    command: [a]
    ports: ["127.0.0.1:5433:5432"]
    volumes: ["a:/var/lib/wakeline"]
  b:
    <<: *member
    command: [b, a]
    ports: ["127.0.0.1:5434:5432"]
    volumes: ["b:/var/lib/wakeline"]
  c:
    <<: *member
    command: [c, a]
    ports: ["127.0.0.1:5435:5432"]
    volumes: ["c:/var/lib/wakeline"]

volumes:
  a:
  b:
  c:
