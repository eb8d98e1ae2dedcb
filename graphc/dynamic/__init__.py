"""Dynamic sizes: one plan, made for the bounds, that serves every size below them."""
