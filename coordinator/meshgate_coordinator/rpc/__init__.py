"""The gRPC services. They turn messages into the core's terms and back, and decide nothing."""
