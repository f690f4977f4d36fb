"""What the cluster is doing and has used: stacks, stalls, the debugger's turns, `workers top` and reports."""
