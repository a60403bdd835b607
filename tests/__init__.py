"""A package, so that the benchmarks can import the programs and servers that the tests use."""
