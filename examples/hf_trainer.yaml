offload_auto: true
offload_dir: ~/.cache/offload # Or a list, with one directory for each drive.
offload_disk: 8GiB

per_device_train_batch_size: 2
max_steps: 5
logging_steps: 1
save_strategy: "no"
