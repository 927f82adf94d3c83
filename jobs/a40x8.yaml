# The paper's hardware: one machine with eight A40s and 32 cores. Fill in the three values in capitals, then:
#
#     ray up jobs/a40x8.yaml
#     ray dashboard jobs/a40x8.yaml    # forwards port 8265, for `ray job submit`
#
# Install probestore with its `cluster` extra, so that `ray` and `probestore` are on the PATH of each machine's login
# shell. Ray finds the cards and their type itself.
cluster_name: probestore-a40x8

provider:
  type: local
  head_ip: HEAD_IP
  worker_ips: []  # further machines, which must see the store too

auth:
  ssh_user: SSH_USER
  ssh_private_key: SSH_KEY_FILE

setup_commands:
  - probestore --help > /dev/null

head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
