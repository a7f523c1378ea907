# A Ray cluster on AWS for actstore: a CPU head, and GPU and CPU workers that scale from zero.
# Set the four values marked EDIT, then follow docs/cluster.md. Run `ray up` from this folder.
cluster_name: actstore
auth_mode: token  # `ray up` gives every node the token of the machine that it runs on
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2  # EDIT: the bucket's region, here and in setup_commands
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}  # half of its cores; the rest are for Ray and a job's driver
    labels: {actstore/grows: gpu}  # tells actstore to ask for GPUs while there are none yet
    node_config:
      InstanceType: m7i.2xlarge
      IamInstanceProfile: {Name: actstore-head}  # EDIT: may use the bucket and start workers, as in docs/cluster.md
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:  # for steps that run the model
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config: &worker
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: actstore-worker}  # EDIT: may use the bucket
      InstanceMarketOptions: {MarketType: spot}  # a node that is taken away loses only its unfinished parts
      ImageId: *image
      BlockDeviceMappings: *disk
  cpu:  # for scans, which would otherwise start GPU nodes
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      <<: *worker
      InstanceType: m7i.4xlarge

# This checkout, as much of it as an installation needs.
file_mounts:
  ~/actstore/actstore: ./actstore
  ~/actstore/pyproject.toml: ./pyproject.toml
  ~/actstore/constraints.txt: ./constraints.txt
  ~/actstore/README.md: ./README.md
  ~/actstore/LICENSE: ./LICENSE
  # For a gated or private model, such as Llama or Gemma, run `hf auth login` here and uncomment the next line.
  # ~/.cache/huggingface/token: ~/.cache/huggingface/token
rsync_exclude: ["**/__pycache__"]

# Each `ray up` runs these again, and by then ~/venv is first on PATH.
setup_commands:
  - aws s3 ls s3://my-activations > /dev/null  # EDIT: the store's bucket. A node that cannot reach it does not join
  - test -x ~/uv/bin/uv || python3 -m pip install --target ~/uv uv==0.13.15
  - test -x ~/venv/bin/python || ~/uv/bin/uv venv --python 3.11.7 ~/venv  # Ray needs one patch version on all nodes
  - ~/uv/bin/uv pip install --python ~/venv --constraint ~/actstore/constraints.txt boto3 --editable ~/actstore
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH AWS_REGION=us-west-2' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
