"""Control flow that data decides: `cond` and `while_loop`."""
