"""`verify`: repeats each device operator on the CPU. It needs only PyTorch, so it serves any device."""
