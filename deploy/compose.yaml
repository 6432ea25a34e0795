# A server, five honest clients and two colluding attackers on the built-in digits, under mutual TLS.
#   docker compose -f deploy/compose.yaml up --build
# FSSL_DEFENSE and FSSL_ROUNDS choose the defense and the length. `down --volumes` clears the run.
name: fssl

x-party: &party
  image: fssl:cpu
  pull_policy: never
  restart: on-failure:5
  environment: {no_proxy: server}  # Docker passes its user's proxy on.
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-health: &health
  test: [CMD, fssl, status, --server, "server:50051", --tls, /srv/fssl/tls]
  interval: 60s
  start_period: 120s

x-client: &client
  <<: *party
  healthcheck: *health
  depends_on:
    server: {condition: service_healthy}

x-honest: &honest
  <<: *client
  command: fssl-client --server server:50051 --tls /srv/fssl/tls --set threads=1

x-attacker: &attacker
  <<: *client
  command: >-
    fssl-client --server server:50051 --tls /srv/fssl/tls --set threads=1
    --role malicious --trigger coordinated --set attack.start=${FSSL_ATTACK_START:-6}
    --set attack.honest_epochs=0 --set attack.epochs=16 --set attack.learning_rate=0.2 --set attack.lambda2=2

services:
  # Runs once, with no network, and is the only container that sees more than its own key.
  certs:
    image: fssl:cpu
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile}
    network_mode: none
    user: root
    command:
      - sh
      - -c
      - >-
        fssl certs init --dir /srv/fssl/certs --host server
        --client honest-1 --client honest-2 --client honest-3 --client honest-4 --client honest-5
        --client attacker-1 --client attacker-2
        && chown -R 10001:10001 /srv/fssl/certs
    volumes:
      - authority:/srv/fssl/certs/authority
      - operator-tls:/srv/fssl/certs/operator
      - server-tls:/srv/fssl/certs/server
      - honest-1-tls:/srv/fssl/certs/clients/honest-1
      - honest-2-tls:/srv/fssl/certs/clients/honest-2
      - honest-3-tls:/srv/fssl/certs/clients/honest-3
      - honest-4-tls:/srv/fssl/certs/clients/honest-4
      - honest-5-tls:/srv/fssl/certs/clients/honest-5
      - attacker-1-tls:/srv/fssl/certs/clients/attacker-1
      - attacker-2-tls:/srv/fssl/certs/clients/attacker-2

  server:
    <<: *party
    command: >-
      fssl-server --listen 0.0.0.0:50051 --tls /srv/fssl/tls --run-dir /srv/fssl/run --min-clients 7
      --defense ${FSSL_DEFENSE:-sentry} --rounds ${FSSL_ROUNDS:-12} --monitor-data digits
    volumes: ["server-tls:/srv/fssl/tls:ro", "run:/srv/fssl/run"]
    healthcheck: {<<: *health, interval: 5s}
    depends_on:
      certs: {condition: service_completed_successfully}

  honest-1: {<<: *honest, volumes: ["honest-1-tls:/srv/fssl/tls:ro"]}
  honest-2: {<<: *honest, volumes: ["honest-2-tls:/srv/fssl/tls:ro"]}
  honest-3: {<<: *honest, volumes: ["honest-3-tls:/srv/fssl/tls:ro"]}
  honest-4: {<<: *honest, volumes: ["honest-4-tls:/srv/fssl/tls:ro"]}
  honest-5: {<<: *honest, volumes: ["honest-5-tls:/srv/fssl/tls:ro"]}
  attacker-1: {<<: *attacker, volumes: ["attacker-1-tls:/srv/fssl/tls:ro"]}
  attacker-2: {<<: *attacker, volumes: ["attacker-2-tls:/srv/fssl/tls:ro"]}

  # docker compose -f deploy/compose.yaml run --rm status
  status:
    image: fssl:cpu
    pull_policy: never
    profiles: [tools]
    command: fssl status --server server:50051 --tls /srv/fssl/tls
    volumes: ["operator-tls:/srv/fssl/tls:ro"]

volumes:
  run:
  authority:
  operator-tls:
  server-tls:
  honest-1-tls:
  honest-2-tls:
  honest-3-tls:
  honest-4-tls:
  honest-5-tls:
  attacker-1-tls:
  attacker-2-tls:
