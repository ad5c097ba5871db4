# No fused kernel or fast path anywhere.
fast_path: false
