"""Cold operations, each written once as a tensor expression, from which TVM generates a kernel for either device."""
