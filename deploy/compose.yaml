# Everything on one machine. Every port is published on loopback only. See docs/deploying.md.
name: keylane

services:
  keylane:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      additional_contexts:
        project: ${PROJECT:?set PROJECT to the full path of your project folder}
      args:
        EXTRAS: ${EXTRAS:-}
    env_file:
      - path: ${PROJECT}/.env # the project's own secrets, such as a provider's key
        required: false
    environment:
      KEYLANE_KAFKA_BOOTSTRAP_SERVERS: kafka:19092
      KEYLANE_DATABASE_URL: postgresql://keylane@postgres/keylane
      PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
      KEYLANE_API_TOKEN: ${KEYLANE_API_TOKEN:?set KEYLANE_API_TOKEN}
    ports: ["127.0.0.1:8470:8470"]
    volumes: ["artifacts:/artifacts"]
    depends_on:
      kafka: { condition: service_healthy }
      postgres: { condition: service_healthy }
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 125s # KEYLANE_GRACE_SECONDS, and the longest hand-over
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.4.0
    command: [bash, /start.sh, /etc/kafka/docker/run]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # One broker has no replica to rely on, so every write is flushed.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # A stalled broker keeps its partitions, as no other could take them. This needs start.sh.
      KAFKA_BROKER_SESSION_TIMEOUT_MS: 86400000
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data", "./kafka/start.sh:/start.sh:ro"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 5m # each check starts a JVM
      start_period: 2m
      start_interval: 5s
    stop_grace_period: 60s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: keylane
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, on which the server does not listen while the image sets it up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, keylane]
      interval: 5s
      start_period: 1m
    shm_size: 256mb
    stop_grace_period: 60s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/keylane.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/keylane.yml:ro
      - ./grafana/keylane.json:/etc/grafana/dashboards/keylane.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  artifacts:
  kafka:
  postgres:
  prometheus:
  grafana:
