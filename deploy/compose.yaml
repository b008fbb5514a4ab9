# In this folder, with the data in ./data and the job in ./job.yaml:
#   ./make-certificates tls
#   docker compose build
#   OWNER=$(id -u):$(id -g) docker compose run train
#   docker compose down
x-member: &member
  image: daskelm
  pull_policy: never # it is built here, and a registry's image of that name is someone else's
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
    restart: on-failure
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
