"""Depthwise convolutions, and those of other narrow groups, by FMA from registers."""
