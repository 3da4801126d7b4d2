# Settle's ledger with its two servers, reachable from this machine only:
#
#   docker compose up --build --wait
#   docker compose exec consumer consumer send account open alice '{"owner": "Alice"}'
#
# Set POSTGRES_PASSWORD (safe to put in a URL) before the first start to replace
# the default, and the *_PORT variables if a port is taken.
name: settle

x-settle: &settle
  build: .
  environment:
    DATABASE_URL: postgres://settle:${POSTGRES_PASSWORD:-settle}@postgres:5432/settle?sslmode=disable
    NATS_URL: nats://nats:4222
  depends_on:
    postgres:
      condition: service_healthy
    nats:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 5
  start_period: 30s

services:
  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: settle
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-settle}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    shm_size: 256mb
    restart: unless-stopped
    healthcheck:
      <<: *health
      # Over TCP, since the temporary server of the first start answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=settle]

  nats:
    image: nats:2.15.3-alpine # the version in go.mod, which the tests run
    command: [--config=/etc/nats/settle.conf]
    configs: [{source: nats, target: /etc/nats/settle.conf}]
    ports: ["127.0.0.1:${NATS_PORT:-4222}:4222"]
    volumes: ["nats:/data"]
    restart: unless-stopped
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  consumer:
    <<: *settle
    ports: ["127.0.0.1:${CONSUMER_OPS_PORT:-9090}:9090"]
    healthcheck:
      <<: *health
      test: [CMD, consumer, probe, "http://127.0.0.1:9090/readyz"]

  relay:
    <<: *settle
    entrypoint: [outbox-relay]
    command: [run]
    ports: ["127.0.0.1:${RELAY_OPS_PORT:-9091}:9091"]
    healthcheck:
      <<: *health
      test: [CMD, outbox-relay, probe, "http://127.0.0.1:9091/readyz"]

configs:
  nats:
    # One server has no other copy, so it syncs each write before it confirms it.
    content: |
      http_port: 8222
      jetstream { store_dir: /data, sync_interval: always }

volumes:
  postgres:
  nats:
