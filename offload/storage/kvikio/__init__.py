"""GPUDirect Storage, through kvikio and cuFile."""
