"""Fused attention, after FlashAttention."""
