"""CUDA templates, the headers that they include, and the emulator."""
