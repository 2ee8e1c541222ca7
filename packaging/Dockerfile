# From the top of the repository: docker build -f packaging/Dockerfile -t wakeline .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /installed

FROM debian:bookworm-slim
# sslrootcert=system needs the authorities' certificates, which this base image lacks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --system --uid 999 --user-group --home-dir /var/lib/wakeline wakeline \
    && install -d -o wakeline -g wakeline -m 0700 /var/lib/wakeline
COPY --from=build /installed/bin/wakeline /usr/local/bin/
USER wakeline
WORKDIR /var/lib/wakeline
ENV PGDATA=/var/lib/wakeline/data
VOLUME /var/lib/wakeline
EXPOSE 5432
ENTRYPOINT ["wakeline"]
# pg_hba.conf still lets in 127.0.0.1 and ::1 alone, until it is given a line for the network.
CMD ["start", "-c", "listen_addresses=*"]
