# In this folder, with the data in ./data and the job in ./job.yaml:
#   ./make-certificates tls
#   docker compose build
#   OWNER=$(id -u):$(id -g) docker compose run train
#   docker compose down
x-member: &member
  image: localhost/daskelm # A name without a host would be someone else's on Docker Hub.
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  user: ${OWNER:-1000:1000} # who can read the key and write to ./data
  networks: [private]
  volumes:
    - ./tls:/etc/daskelm/tls:ro
    - ./job.yaml:/etc/daskelm/job.yaml:ro
    - ./data:/data
  environment:
    DASK_SCHEDULER_ADDRESS: tls://scheduler:8786

services:
  scheduler:
    <<: *member
    build: { context: .., dockerfile: deploy/Dockerfile } # once, as builds of one tag would race
    command: dask scheduler --protocol tls --port 8786 --dashboard-address 127.0.0.1:8787
  worker:
    <<: *member
    command: dask worker --nthreads 2 --memory-limit 2GiB --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    restart: unless-stopped # A worker that the scheduler drops exits with 0.
    deploy:
      replicas: 2
      resources: { limits: { cpus: "2", memory: 2560M } }
  train:
    <<: *member
    command: daskelm train --config /etc/daskelm/job.yaml
    depends_on: [scheduler, worker]

networks:
  private:
    internal: true # no route in or out, and no port is published
