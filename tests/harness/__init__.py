"""What the tests run on: a CUDA stand-in, a system-call fault injector, and their pytest wiring."""
