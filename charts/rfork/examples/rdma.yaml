# Weights move over RDMA. Build the image with an ENGINE.
rdma:
  enabled: true
  resources: {rdma/hca: 1}
  networks: [compute-0, compute-1] # For RoCE through Multus. Leave it out where pods need no second network.
settings:
  nics: ^mlx5_bond* # Keeps the engine off the storage NICs. Leave it out to use them all.
