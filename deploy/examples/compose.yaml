# A secured coordinator, the dashboard and a job of two nodes, on one machine. For a trial only:
# all the services share one volume of credentials. Build the image as `meshgate` first.
name: meshgate

x-container: &container
  image: meshgate
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *container
  command: >-
    meshgate run --job example --topology dp=2,tp=2 --nproc-per-node 2 -- python3 /app/train.py
  volumes: ["credentials:/etc/meshgate:ro", "./train.py:/app/train.py:ro"]
  depends_on:
    coordinator: {condition: service_healthy}

x-worker: &worker
  MESHGATE_COORDINATOR: coordinator:29600
  MESHGATE_TLS_CA: /etc/meshgate/ca.crt
  MESHGATE_TOKEN_FILE: /etc/meshgate/worker.token

services:
  credentials:
    <<: *container
    command:
      - sh
      - -c
      - test -e /etc/meshgate/tokens.yaml || meshgate credentials /etc/meshgate --host coordinator
    volumes: ["credentials:/etc/meshgate"]

  coordinator:
    <<: *container
    command: >-
      meshgate-coordinator --listen 0.0.0.0:29600 --monitor 127.0.0.1:29601
      --server-cert /etc/meshgate/server.crt --server-key /etc/meshgate/server.key
      --tokens /etc/meshgate/tokens.yaml
    volumes: ["credentials:/etc/meshgate:ro", "store:/var/lib/meshgate"]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1:29601"); c.request("GET", "/readyz"); exit(c.getresponse().status != 200)
      interval: 2s
      start_period: 60s
    restart: unless-stopped
    depends_on:
      credentials: {condition: service_completed_successfully}

  dashboard:
    <<: *container
    command: meshgate dashboard --listen 0.0.0.0:29680 --insecure
    environment: {<<: *worker, MESHGATE_TOKEN_FILE: /etc/meshgate/viewer.token}
    volumes: ["credentials:/etc/meshgate:ro"]
    # It has no login, so only this machine may reach it.
    ports: ["127.0.0.1:29680:29680"]
    restart: unless-stopped
    depends_on:
      coordinator: {condition: service_healthy}

  node-0:
    <<: *node
    environment: {<<: *worker, MESHGATE_NAME: node-0}

  node-1:
    <<: *node
    environment: {<<: *worker, MESHGATE_NAME: node-1}

volumes:
  credentials:
  store:
