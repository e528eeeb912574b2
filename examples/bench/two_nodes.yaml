# A DLComm config. Try it on one machine with:
#   shoal bench config examples/bench/two_nodes.yaml -n 4 --ranks-per-node 2
framework: pytorch
ccl_backend: shoal
extended_logging: off
barrier: on
device_type: cpu
memory_source: host
order_of_run: [weights, gradients]

weights:
  comm_group: within_node
  num_compute_nodes: 2
  num_devices_per_node: 2
  device_ids_per_node: [0, 1]
  verify_correctness: on
  collective:
    collective_name: allgather
    iterations: 20
    warmup_iterations: 2
    payload:
      dtype: bfloat16
      buffer_size: 100KB

gradients:
  comm_group: across_node
  num_compute_nodes: 2
  num_devices_per_node: 2
  device_ids_per_node: [0, 1]
  verify_correctness: on
  collective:
    collective_name: allreduce
    collective_op: sum
    scale_out_algorithm: ring
    iterations: 20
    warmup_iterations: 2
    payload:
      dtype: float32
      buffer_size: 1MB
