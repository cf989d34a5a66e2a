"""Between the IR and the protobufs."""
