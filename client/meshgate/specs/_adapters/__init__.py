"""One module for each framework. Each is imported only when its framework is in use."""
