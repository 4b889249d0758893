# Chat on port 8000, embeddings on 8001 and reranking on 8002.
name: vllm-backend

x-server: &server
  build:
    context: ../..
    dockerfile: examples/deploy/Containerfile
  init: true
  restart: unless-stopped
  # A little more than the image's --shutdown-timeout, in which streams finish.
  stop_grace_period: 135s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Each is passed on only if you have set it.
  environment: [HF_TOKEN, VLLM_API_KEY]
  volumes: ["cache:/cache"]

services:
  chat:
    <<: *server
    command: [HuggingFaceTB/SmolLM2-360M-Instruct, --quantization=smoothquant]
    ports: ["127.0.0.1:8000:8000"]
  embeddings:
    <<: *server
    command: [sentence-transformers/all-MiniLM-L6-v2, --quantization=smoothquant]
    ports: ["127.0.0.1:8001:8000"]
  reranking:
    <<: *server
    command: [cross-encoder/ms-marco-MiniLM-L6-v2, --quantization=smoothquant]
    ports: ["127.0.0.1:8002:8000"]

volumes:
  cache:
