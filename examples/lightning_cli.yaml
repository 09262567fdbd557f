seed_everything: 0
trainer:
  max_steps: 3
  log_every_n_steps: 1
  enable_checkpointing: false
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: .
  callbacks:
    - class_path: offload.integrations.lightning.OffloadCallback
      init_args:
        path: ~/.cache/offload # Or a list, with one directory for each drive.
        disk: 8GiB
