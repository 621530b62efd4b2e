"""What all hosts share at run time: the ops' specs, argument checks, shapes and sharding."""
