"""A CPU model of csrc/ptx/, under which the real kernels run. See docs/cpu-model.md."""
