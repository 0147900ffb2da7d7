# The image that the Helm chart in kubernetes/chart runs.
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package meshpact --package meshpact-kubernetes \
    --features meshpact/cli,meshpact-kubernetes/program --bins

FROM debian:trixie-slim
# The init container of an injected pod runs nft.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates nftables \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/meshpact /source/target/release/meshpact-kubernetes /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["meshpact"]
