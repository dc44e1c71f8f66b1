"""Forms the same job with meshgate and with its peers. docs/performance.md has the method."""
