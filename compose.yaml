# docker compose up --wait                  on the CPU
# docker compose --profile gpu up --wait    on one NVIDIA card of 40 GB or more
# docker compose exec gateway cat /tokens/operate    the token that the console asks for
name: livesub

x-environment: &environment
  LIVESUB_NATS: nats://nats:4222
  LIVESUB_HEALTH_PORT: "8081"
  LIVESUB_TO: ${LIVESUB_TO:-de}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  # These are passed on if the shell sets them.
  LIVESUB_FROM:
  LIVESUB_PRESET:
  LIVESUB_POLICY:
  LIVESUB_LATENCY:
  LIVESUB_CHUNK_MS:
  LIVESUB_ASR_MODEL:
  LIVESUB_ALIGNER_MODEL:
  LIVESUB_MT_MODEL:
  LIVESUB_ENGINE:
  LIVESUB_PRECISION:
  LIVESUB_CUDA_GRAPHS:
  LIVESUB_KEEP_TARGET_CACHE:
  LIVESUB_THREADS:
  LIVESUB_CACHE_SLOTS:
  LIVESUB_LOG_LEVEL:
  LIVESUB_LOG_FORMAT:
  LIVESUB_MAX_SESSIONS:
  LIVESUB_ALLOW_HOSTS:

x-model-environment: &model-environment
  <<: *environment
  HF_TOKEN:

# For the gateway and the publisher. The first to start generates the operator's token, unless the shell sets one.
x-api-environment: &api-environment
  <<: *environment
  LIVESUB_HOST: 0.0.0.0
  LIVESUB_OPERATE_TOKEN_FILE: /tokens/operate
  LIVESUB_OPERATE_TOKEN:
  LIVESUB_SEND_TOKEN:
  LIVESUB_SERVER_NAMES:
  LIVESUB_ALLOW_ORIGINS:

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-livesub: &livesub
  <<: *confined
  build: { context: ., target: cpu, args: [TORCH_INDEX_URL] }
  init: true
  environment: *environment
  depends_on: &after-nats
    nats: { condition: service_healthy }
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, os, sys
        service = http.client.HTTPConnection("127.0.0.1", int(os.environ["LIVESUB_HEALTH_PORT"]))
        service.request("GET", "/readyz")
        sys.exit(service.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    start_period: 60m # The first start downloads the models.

x-on-cpu: &on-cpu
  <<: *livesub
  profiles: ["", cpu] # The empty profile is active when none is specified.
  environment: *model-environment
  volumes: ["models:/cache"] # Models, converted weights and compiled kernels.

x-on-gpu: &on-gpu
  <<: *on-cpu
  profiles: [gpu]
  build: { context: ., target: gpu }
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

services:
  nats:
    <<: *confined
    image: nats:2.15-alpine
    user: "65534:65534"
    command: [nats-server, --jetstream, --store_dir, /tmp/store, --port, "4222", --http_port, "8222"]
    volumes: ["nats:/tmp"] # A new volume takes the mode of its mount point, and anyone may write to /tmp.
    ports: ["127.0.0.1:4222:4222"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      start_period: 1m

  jaeger:
    <<: *confined
    image: jaegertracing/jaeger:2.10.0
    user: "10001"
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]
      interval: 5s
      start_period: 1m

  asr:
    <<: *on-cpu
    command: &asr [service, asr]

  aligner:
    <<: *on-cpu
    command: &aligner [service, aligner]

  mt-engine:
    <<: *on-cpu
    command: &mt-engine [service, mt-engine]

  # The shares leave a tenth of the card for the three CUDA contexts. See docs/deploy.md.
  asr-gpu:
    <<: *on-gpu
    command: *asr
    environment: { <<: *model-environment, LIVESUB_DEVICE: cuda, LIVESUB_GPU_SHARE: "0.26" }

  aligner-gpu:
    <<: *on-gpu
    command: *aligner
    environment: { <<: *model-environment, LIVESUB_DEVICE: cuda, LIVESUB_GPU_SHARE: "0.09" }

  mt-engine-gpu:
    <<: *on-gpu
    command: *mt-engine
    environment: { <<: *model-environment, LIVESUB_DEVICE: cuda, LIVESUB_GPU_SHARE: "0.55" }
    shm_size: 1gb # vLLM's processes communicate through shared memory.

  policy:
    <<: *livesub
    command: [service, policy]

  publisher:
    <<: *livesub
    command: [service, publisher]
    environment: { <<: *api-environment, LIVESUB_PORT: "8082", LIVESUB_GRPC_PORT: "50052" }
    volumes: ["tokens:/tokens"]
    ports: ["127.0.0.1:8082:8082", "127.0.0.1:50052:50052"]

  gateway:
    <<: *livesub
    command: [service, gateway]
    environment: { <<: *api-environment, LIVESUB_PORT: "8080", LIVESUB_GRPC_PORT: "50051" }
    volumes: ["tokens:/tokens"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    depends_on:
      <<: *after-nats
      policy: { condition: service_healthy }
      asr: &if-in-profile { condition: service_healthy, required: false }
      aligner: *if-in-profile
      mt-engine: *if-in-profile
      asr-gpu: *if-in-profile
      aligner-gpu: *if-in-profile
      mt-engine-gpu: *if-in-profile

volumes:
  models:
  nats:
  tokens:
